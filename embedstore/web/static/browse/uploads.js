// Keeps the pictures that the user has searched by, in this browser only. The address names one by its id.
// A File does not survive in `history.state`. It is held in memory, and in IndexedDB for a reload.

const KEPT_PICTURES = 10;
const THUMBNAIL_HEIGHT = 96;
const STORE = "pictures";

const filesById = new Map();

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function openStore(mode) {
  const opening = indexedDB.open("embedstore");
  opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
  const database = await resultOf(opening);
  return database.transaction(STORE, mode).objectStore(STORE);
}

async function persist(id, file) {
  const store = await openStore("readwrite");
  store.put(file, id);
  const ids = await resultOf(store.getAllKeys());  // oldest first, since an id is a time
  for (const oldId of ids.slice(0, -KEPT_PICTURES)) store.delete(oldId);
}

// Keeps a picture, and returns its id.
export async function keepUpload(file) {
  const id = `${Date.now()}`;
  const copy = new File([await file.arrayBuffer()], file.name, {type: file.type});  // The file on disk may change.
  filesById.set(id, copy);
  persist(id, copy).catch(() => {});  // A browser may refuse storage. Then only a reload loses the picture.
  return id;
}

// Returns the picture with that id, or undefined if this browser does not have it.
export async function findUpload(id) {
  if (filesById.has(id)) return filesById.get(id);
  return openStore("readonly").then(store => resultOf(store.get(id))).catch(() => undefined);
}

// Returns a small copy of a picture as a data URL, or "" if it is of a format that only the server reads.
export async function thumbnailOf(file) {
  try {
    const bitmap = await createImageBitmap(file, {resizeHeight: THUMBNAIL_HEIGHT, resizeQuality: "medium"});
    const canvas = Object.assign(document.createElement("canvas"), {width: bitmap.width, height: bitmap.height});
    canvas.getContext("2d").drawImage(bitmap, 0, 0);
    return canvas.toDataURL();
  } catch {
    return "";
  }
}
