// The bar above the images: how many there are, the filters in use, the slider that moves the line, and Download.
import {$, element} from "../common.js";
import {amend, filters, navigate, param, setFilters} from "./address.js";
import {download, downloadText} from "./download.js";
import {counted, percent, readable} from "./format.js";
import {titleOf, valueName} from "./sidebar.js";
import {emit, on, page} from "./state.js";
import {icon, singleClick} from "./widgets.js";

const OPERATOR_WORDS = {"=": "", "in": "", "!=": "not ", ">=": "from ", "<=": "up to ", ">": "over ", "<": "under "};

// Shows a sentence above the images, or with no text hides it. `action` is {text, run}.
export function showNotice(text, action) {
  $("#notice").hidden = !text;
  $("#notice p").textContent = text;
  Object.assign($("#notice button"), {hidden: !action, textContent: action?.text, onclick: action?.run});
}

// Moves the line, so that the matches are the images with at least this strength.
export function moveCut(cut) {
  page.list.cut = cut;
  amend({cut});
  emit("cut");
}

function clearFilters() {
  navigate({filters: ""});
}

function heading(list) {
  const count = list.matchCount;
  if (!list.search) return count ? counted(count, "image") : "No images";
  if (!list.search.is_text) return count ? `The ${counted(count, "most similar image")}` : "No image is that similar";
  const query = `for “${param("q")}”`;
  if (!count) return list.mayHaveMoreMatches ? `No match so far ${query}` : `No matches ${query}`;
  const matches = counted(count, "match", "matches");
  return list.mayHaveMoreMatches ? `At least ${matches} ${query}` : `${matches} ${query}`;
}

function drawNotice(list) {
  if (!list.collectionSize) {
    showNotice("This collection is empty. encode-images adds images to it.");
  } else if (!list.total) {
    showNotice("No image passes these filters.", {text: "Clear the filters", run: clearFilters});
  } else if (list.mayHaveMoreMatches && !list.search.is_scanned) {
    const action = {text: `Check all ${list.search.passing.toLocaleString()}`, run: () => navigate({check_all: 1})};
    showNotice(`Only the ${list.total.toLocaleString()} nearest images have been checked.`, action);
  } else if (!list.matchCount) {
    const among = filters().length ? " that passes the filters" : "";
    const verdict = list.search.is_text ? "seems to show that" : "is close to that picture";
    showNotice(`No image${among} ${verdict}. The nearest ones are below the line.`);
  } else {
    showNotice("");
  }
}

function drawList() {
  const {list} = page;
  $("#download").disabled = !list?.matchCount;
  $("#download span").textContent = list ? downloadText(list.matchCount) : "Download";
  $("#cut").hidden = !list?.search || !list.total;
  if (!list) return;
  $("#message").textContent = heading(list);
  $("#hide-filters").textContent = `Show ${counted(list.matchCount, "image")}`;
  drawNotice(list);
  if (list.search) {
    $("#cut span").textContent = list.search.is_text ? "Match from" : "Alike from";
    $("#cut input").value = 100 * list.cut;
    $("#cut output").textContent = percent(Math.max(0, list.cut));
  }
}

function describe({column, op, value}) {
  if (op === "contains") return `contains “${value}”`;
  const values = op === "in" ? [value].flat().map(item => valueName(column, item)).join(", ") : readable(value);
  return `${OPERATOR_WORDS[op] ?? op}${values}`;
}

function makeChip(column, columnFilters) {
  const title = titleOf(column);
  const text = columnFilters.map(describe).join(" ");
  const onclick = singleClick(() => setFilters(column, columnFilters.map(filter => filter.op), []));
  const words = element("span", {}, element("small", {textContent: title}), ` ${text}`);
  return element("button", {className: "chip", ariaLabel: `Remove: ${title} ${text}`, onclick}, words, icon("close"));
}

export function drawChips() {
  const byColumn = Map.groupBy(filters(), filter => `${filter.column}`);
  const chips = [...byColumn].map(([column, columnFilters]) => makeChip(column, columnFilters));
  if (chips.length > 1) {
    chips.push(element("button", {className: "quiet", textContent: "Clear all", onclick: clearFilters}));
  }
  $("#chips").replaceChildren(...chips);
}

export function startToolbar() {
  on(["address"], drawChips);
  on(["list", "cut"], drawList);
  $("#download").onclick = singleClick(() => download(page.list, [[0, page.list.matchCount]]));
  $("#cut input").onchange = ({target}) => moveCut(target.value / 100);
  $("#cut input").oninput = ({target}) => {  // The address waits, since a browser limits how often it may change.
    page.list.cut = target.value / 100;
    emit("cut");
  };
}
