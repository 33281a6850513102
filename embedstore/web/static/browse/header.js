// The top of the page: the collection's name and size, the search by text or picture, and Share.
import {$, THUMBNAIL_SIDE, about, pictureUrl, requestJson} from "../common.js";
import {NO_QUERY, filters, navigate, param, queryStringWith} from "./address.js";
import {counted, fileName} from "./format.js";
import {on, page, questions} from "./state.js";
import {findUpload, keepUpload, thumbnailOf} from "./uploads.js";
import {HAS_MOUSE, isTyping, openDialog, showFailure} from "./widgets.js";

const PLACEHOLDER = HAS_MOUSE ? "Describe an image, or drop one here" : "Describe an image";
const LOOPBACK = ["127.0.0.1", "localhost", "[::1]"];

function drawQueryPicture(src, name) {
  $("#query-picture").hidden = !src;
  if (src) $("#query-picture").src = src;
  $("#q").placeholder = name ? `Like ${name}` : PLACEHOLDER;
}

async function drawQuery() {
  const like = param("like");
  const uploadId = param("picture");
  $("#q").value = param("q");
  $("#clear-query").hidden = !(param("q") || like || uploadId);
  if (!uploadId) {
    drawQueryPicture(like && pictureUrl(like, THUMBNAIL_SIDE), fileName(like));
    return;
  }
  const file = await findUpload(uploadId);
  const thumbnail = file && await thumbnailOf(file);
  if (param("picture") === uploadId) drawQueryPicture(thumbnail, file?.name);
}

async function searchByPicture(file) {
  if (!file) return;
  try {
    const picture = await keepUpload(file);
    navigate({...NO_QUERY, picture});
  } catch (error) {
    showFailure("upload", `${file.name} cannot be read.`, error, () => $("#file").click());
  }
}

// Returns the query string of a shared link, and what the user must know about it.
function viewToShare() {
  const changes = {};
  const notes = [];
  if (param("picture")) {
    Object.assign(changes, NO_QUERY);
    notes.push("Your picture is not part of the link.");
  }
  const sharedFilters = filters().filter(({column}) => !about.position_columns.includes(column));
  if (sharedFilters.length < filters().length) {
    changes.filters = sharedFilters.length ? JSON.stringify(sharedFilters) : "";
    notes.push("Your filters on a position are not part of the link.");
  }
  return {queryString: queryStringWith(changes), note: notes.join(" ")};
}

async function share() {
  try {
    const {url} = await requestJson("share");
    const {queryString, note} = viewToShare();
    $("#share-dialog input").value = new URL(url, location.href) + queryString;
    Object.assign($("#share-note"), {textContent: note, hidden: !note});
    $("#local-note").hidden = !LOOPBACK.includes(location.hostname);
    $("#copy").textContent = "Copy";
    openDialog($("#share-dialog"));
  } catch (error) {
    showFailure("share", "There is no link yet.", error, share);
  }
}

async function copyLink() {
  const field = $("#share-dialog input");
  field.select();
  try {
    await navigator.clipboard.writeText(field.value);
    $("#copy").textContent = "Copied";
  } catch {  // A page that came by plain HTTP from another machine has only the older way.
    $("#copy").textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl C";
  }
}

export function startHeader() {
  document.title = `${about.name} · embedstore`;
  $("#name").textContent = about.name;
  $("#read-only").hidden = !about.read_only;
  $("#review").hidden = about.read_only || !questions[0].hasClasses;
  on(["address"], drawQuery);
  on(["list"], () => {
    if (page.list) $("#size").textContent = counted(page.list.collectionSize, "image");
  });

  $("#search").onsubmit = event => {
    event.preventDefault();
    const text = $("#q").value.trim();
    if (text || param("q")) navigate({...NO_QUERY, q: text});
    $("#q").blur();  // which puts a phone's keyboard away
  };
  $("#clear-query").onclick = () => navigate(NO_QUERY);
  $("#choose").onclick = () => $("#file").click();
  $("#file").onchange = async ({target}) => {
    await searchByPicture(target.files[0]);
    target.value = "";  // so that the same file can be chosen again
  };
  $("#share").onclick = share;
  $("#copy").onclick = copyLink;

  addEventListener("dragover", event => event.preventDefault());
  addEventListener("drop", event => {
    event.preventDefault();
    searchByPicture(event.dataTransfer.files[0]);
  });
  addEventListener("paste", event => {
    const hasText = event.clipboardData.types.includes("text/plain");  // A spreadsheet copies a picture with its text.
    if (!hasText) searchByPicture(event.clipboardData.files[0]);
  });
  addEventListener("keydown", event => {
    if (event.key !== "/" || isTyping(event) || $("dialog[open]")) return;
    event.preventDefault();
    $("#q").select();
  });
}
