// The browse page: searches and filters the store, and shows one image at a time in a dialog.
// The address holds the state. Only a dropped picture cannot be in it, and stays in `history.state`.
import {
  $, LARGE_SIDE, NONE, THUMBNAIL_SIDE, about, arrowStep, classNames, element, nameOf, pictureUrl, request, requestJson,
  showError, showMessage,
} from "./common.js";

const NO_CLASS = "(no class)";  // the class menu's entry for images without a prediction
const HIDDEN_FIELDS = ["uri", "box", "name", "query"];  // left out of the dialog
const MIN_PROBABILITY = 0.5;  // below this, an image probably does not show the text
const DOWNLOAD_LIFETIME_MS = 60000;
const SHOW_MORE = "Show more";

const hasClasses = classNames.size > 0;
const captions = new WeakMap();  // each row's caption element
let rows = [];  // A row's `query` is the probability that it shows the text.
let shownQuery = null;  // the query string that `rows` belong to
let latestLoad = 0;  // numbers the requests, so that a late answer to an old one is ignored
let isLoading = false;
let dialogAddedHistory = false;  // Opening the dialog added an entry to the history, which closing it takes back.

// ---- The address

function addressParams() {
  return new URLSearchParams(location.search);
}

function currentFilters() {
  return JSON.parse(addressParams().get("filters") ?? "[]");
}

// Returns the address with those parameters changed. An empty value removes one.
function addressWith(changes) {
  const params = addressParams();
  for (const [key, value] of Object.entries(changes)) {
    if (value) params.set(key, value);
    else params.delete(key);
  }
  return params.size ? `?${params}` : location.pathname;
}

function navigate(changes, droppedPicture = history.state) {
  history.pushState(droppedPicture, "", addressWith({open: "", ...changes}));
  render();
}

// Returns the address's query and filters as a form for the server.
function searchForm(extraFields) {
  const params = addressParams();
  const filters = currentFilters();
  const chosenClass = params.get("class");
  if (chosenClass) {
    filters.push({column: "prediction", op: "=", value: chosenClass === NO_CLASS ? null : chosenClass});
  }
  const fields = {
    q: params.get("q"),
    like: params.get("like"),
    image: history.state,
    filters: JSON.stringify(filters),
    ...extraFields,
  };
  const form = new FormData();
  for (const [key, value] of Object.entries(fields)) {
    if (value) form.set(key, value);
  }
  return form;
}

// ---- The header

function option(value, textContent = value) {
  return element("option", {value, textContent});
}

function classOptions() {
  return [...classNames].map(([id, name]) => option(id, name));
}

function chip(text, remove) {
  return element("button", {textContent: `${text} ×`, ariaLabel: `Remove: ${text}`, onclick: remove});
}

function removeFilter(position) {
  const filters = currentFilters();
  filters.splice(position, 1);
  navigate({filters: JSON.stringify(filters)});
}

function drawControls() {
  const params = addressParams();
  $("#q").value = params.get("q") ?? "";
  $("#class").value = params.get("class") ?? "";
  const chips = currentFilters().map(
    ({column, op, value}, position) => chip(`${column} ${op} ${value}`, () => removeFilter(position)),
  );
  if (params.has("like")) {
    chips.push(chip(`Like ${fileName(params.get("like"))}`, () => navigate({like: ""})));
  }
  if (history.state) {
    chips.push(chip(`Like ${history.state.name}`, () => navigate({picture: ""}, null)));
  }
  $("#chips").replaceChildren(...chips);
}

// Returns the line that says what the grid shows.
function describeRows() {
  if (addressParams().has("picture") && !history.state) {
    return "This address was for a dropped picture, which it cannot hold. Drop the picture again.";
  }
  if (!rows.length) {
    if (shownQuery === "") return "This store has no images yet.";
    return "No image matches. Remove a filter, or choose another class.";
  }
  let count = `${rows.length.toLocaleString()} ${rows.length === 1 ? "image" : "images"}`;
  if (!$("#more").hidden) count += " so far";
  if (rows.every(row => typeof row.query === "number" && row.query < MIN_PROBABILITY)) {
    return `${count}. None seems to show that, so these are only the nearest.`;
  }
  return "score" in rows[0] ? `${count}, best first.` : `${count}.`;
}

// ---- The grid

function fileName(path) {
  return path.split("/").pop();
}

function captionText(row) {
  if (row.answered_by === "user") return `${nameOf(row.prediction ?? NONE)} ✓`;
  if (row.prediction) return `${nameOf(row.prediction)} ${Math.round(100 * row.probability)}%`;
  if (hasClasses) return row.reason ?? "not sure";
  return row.label ?? fileName(row.path);
}

function makeCard(row) {
  const picture = element("img", {loading: "lazy", alt: row.path, src: pictureUrl(row.uri, THUMBNAIL_SIDE)});
  const caption = element("span", {textContent: captionText(row)});
  captions.set(row, caption);
  const onclick = () => {
    history.pushState(history.state, "", addressWith({open: row.uri}));
    dialogAddedHistory = true;
    showDialog(row);
  };
  return element("button", {className: "card", title: row.path, onclick}, picture, caption);
}

async function loadMore() {
  const thisLoad = ++latestLoad;
  isLoading = true;
  showMessage("Loading…");
  try {
    const page = await requestJson("rows", searchForm({start: rows.length}));
    if (thisLoad !== latestLoad) return;
    rows.push(...page.rows);
    $("#grid").append(...page.rows.map(makeCard));
    Object.assign($("#more"), {hidden: !page.more, textContent: SHOW_MORE});
    showMessage(describeRows());
  } catch (error) {
    if (thisLoad !== latestLoad) return;
    showError(error.message);
    Object.assign($("#more"), {hidden: false, textContent: "Try again"});
  }
  isLoading = false;
}

// Makes the page show what the address says.
async function render() {
  dialogAddedHistory = false;
  try {
    drawControls();
  } catch {
    navigate({filters: ""});  // The address was cut short, so its filters are not JSON.
    return;
  }

  const params = addressParams();
  params.delete("open");
  if (shownQuery !== params.toString()) {
    shownQuery = params.toString();
    rows = [];
    $("#more").hidden = true;
    $("#detail").close();
    $("#grid").replaceChildren();
    await loadMore();
  }

  const uri = addressParams().get("open");
  if (!uri) {
    $("#detail").close();
    return;
  }
  const row = rows.find(candidate => candidate.uri === uri) ?? await fetchRow(uri);
  if (row) showDialog(row);
}

// Fetches a row that is not in the grid, by searching for images like it.
async function fetchRow(uri) {
  try {
    const page = await requestJson("rows", {like: uri});
    return page.rows.find(row => row.uri === uri);
  } catch (error) {
    showError(error.message);
    return undefined;
  }
}

// ---- The dialog

function drawBox(box) {
  const outline = $("#detail i");
  outline.hidden = !box;
  if (!box) return;
  const [left, top, right, bottom] = box;
  outline.style.inset = [top, 1 - right, 1 - bottom, left].map(share => `${100 * share}%`).join(" ");
}

function drawFields(row) {
  const items = [];
  for (const [key, value] of Object.entries(row)) {
    if (value === null || HIDDEN_FIELDS.includes(key)) continue;
    items.push(element("dt", {textContent: key.replaceAll("_", " ")}));
    items.push(element("dd", {textContent: key === "prediction" ? nameOf(value) : value}));
  }
  $("#detail dl").replaceChildren(...items);
}

// Returns what the label field starts with. A stored label may be a class's id or its name.
function initialLabel(row) {
  if (!hasClasses) return row.label ?? "";
  const label = row.label?.toLowerCase();
  const stored = [...$("#label").options].find(
    ({value, text}) => value.toLowerCase() === label || text.toLowerCase() === label,
  );
  return stored?.value ?? row.prediction ?? "";
}

function showDialog(row) {
  $("#detail img").src = pictureUrl(row.uri, LARGE_SIDE);
  drawBox(row.box);
  drawFields(row);
  const field = $(hasClasses ? "#label" : "#typed");
  field.value = initialLabel(row);
  $("#saved").textContent = "";
  $("#like").onclick = () => navigate({like: row.uri, q: "", picture: ""}, null);
  $("#correct").onsubmit = event => {
    event.preventDefault();
    saveLabel(row, field.value.trim());
  };
  if (!$("#detail").open) $("#detail").showModal();
}

async function saveLabel(row, label) {
  try {
    const saved = await requestJson("labels", [{uri: row.uri, label, replaces: row.label}]);
    const copies = rows.filter(other => other.uri in saved);
    for (const changed of new Set([row, ...copies])) {
      changed.label = label;
      if (hasClasses) Object.assign(changed, {prediction: label, probability: null, answered_by: "user"});
      captions.get(changed)?.replaceChildren(captionText(changed));
    }
    showDialog(row);
    $("#saved").textContent = "Saved.";
  } catch (error) {
    if (error.labels) {
      row.label = error.labels[row.uri];
      const name = nameOf(row.label) ?? "";
      $("#saved").textContent = `Not saved: someone has just labelled this "${name}". Save again to replace that.`;
    } else {
      $("#saved").textContent = `Not saved. ${error.message}`;
    }
  }
}

function onDialogClosed() {
  if ($("#detail").open) return;  // It was opened again before this event came.
  if (dialogAddedHistory) history.back();
  else history.replaceState(history.state, "", addressWith({open: ""}));
}

// ---- Actions

async function downloadCsv() {
  try {
    const response = await request("selection.csv", searchForm({count: rows.length}));
    const href = URL.createObjectURL(await response.blob());
    element("a", {href, download: `${about.name}.csv`}).click();
    setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_LIFETIME_MS);
  } catch (error) {
    showError(error.message);
  }
}

function searchByPicture(file) {
  // The time makes the address differ for each picture, so that the grid is loaded again.
  if (file) navigate({q: "", like: "", picture: `${Date.now()}`}, file);
}

function searchByText(event) {
  event.preventDefault();
  navigate({q: $("#q").value.trim(), like: "", picture: ""}, null);
}

function addFilter(event) {
  event.preventDefault();
  $("details").open = false;
  const filter = {column: $("#column").value, op: $("#op").value, value: $("#value").value};
  navigate({filters: JSON.stringify([...currentFilters(), filter])});
}

function moveFocus(event) {
  const step = arrowStep(event.key);
  if (!step || event.altKey) return;
  event.preventDefault();
  const cards = [...$("#grid").children];
  cards[cards.indexOf(event.target) + step]?.focus();
}

// Loads the next page as its button nears the window. After an error, it waits for a click.
function loadWhenNear([entry]) {
  if (entry.isIntersecting && $("#more").textContent === SHOW_MORE) $("#more").click();
}

// ---- Start

$("#class").append(...classOptions(), option(NO_CLASS, "No class"));
$("#label").append(...classOptions(), option(NONE, nameOf(NONE)));
$("#column").append(...about.columns.map(name => option(name)));
$("#op").append(...about.operators.map(name => option(name)));
$(hasClasses ? "#typed" : "#label").remove();
$("#class").hidden = !hasClasses;
$("#review").hidden = !hasClasses || about.read_only;
$("#correct").hidden = about.read_only;

$("#search").onsubmit = searchByText;
$("#filter").onsubmit = addFilter;
$("#class").onchange = () => navigate({class: $("#class").value});
$("#choose").onclick = () => $("#file").click();
$("#file").onchange = ({target}) => {
  searchByPicture(target.files[0]);
  target.value = "";  // so that the same file can be chosen again
};
$("#download").onclick = downloadCsv;
$("#more").onclick = () => {
  if (!isLoading) loadMore();
};
$("#detail").onclose = onDialogClosed;
$("#grid").onkeydown = moveFocus;
addEventListener("dragover", event => event.preventDefault());
addEventListener("drop", event => {
  event.preventDefault();
  searchByPicture(event.dataTransfer.files[0]);
});
addEventListener("popstate", render);
new IntersectionObserver(loadWhenNear, {rootMargin: "300px"}).observe($("#more"));
render();
