// Lists the labels that have been given on the pages, from the store's history, and takes one change back.
import {$, about, element, requestJson} from "../common.js";
import {columnTitle, counted} from "./format.js";
import {undoChange} from "./labelling.js";
import {questions} from "./state.js";
import {openDialog, showFailure, singleClick} from "./widgets.js";

const TIME_FORMAT = new Intl.DateTimeFormat(undefined, {dateStyle: "medium", timeStyle: "short"});

function makeEntry(change) {
  const facts = [counted(change.images, "image"), TIME_FORMAT.format(new Date(change.time))];
  const question = questions.find(({name}) => name === change.column);
  if (questions.length > 1 || !question) facts.unshift(columnTitle(question?.title ?? change.column));
  const what = element("strong", {textContent: change.detail || "labelled in a review"});
  const button = element("button", {textContent: change.is_undone ? "Undone" : "Undo", disabled: change.is_undone});
  button.onclick = singleClick(async () => {
    button.disabled = true;
    await undoChange(change.number);
    if ($("#history-dialog").open) showHistory();
  });
  return element("li", {}, element("div", {}, what, element("small", {textContent: facts.join(" · ")})), button);
}

async function showHistory() {
  try {
    const changes = await requestJson("changes");
    $("#history-dialog ol").replaceChildren(...changes.map(makeEntry));
    $("#history-dialog > p").textContent = changes.length
      ? "The latest labels that anyone has given on these pages."
      : "No label has been given on these pages yet.";
    openDialog($("#history-dialog"));
  } catch (error) {
    showFailure("history", "The history did not load.", error, showHistory);
  }
}

export function startHistory() {
  $("#show-history").hidden = about.read_only;
  $("#show-history").onclick = showHistory;
}
