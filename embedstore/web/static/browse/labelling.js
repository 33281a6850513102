// Saves labels and takes them back, one request at a time and in the order in which they were asked for.
// A save names its images at the moment of the click. Its answer changes cards and toasts, and never what is on show.
import {about, requestJson} from "../common.js";
import {sizeOf} from "./download.js";
import {counted, fileName, labelName} from "./format.js";
import {emit, page, questions} from "./state.js";
import {hideToast, isTyping, showFailure, showToast} from "./widgets.js";

const CONFLICT = 409;

// A save is {list, ranges, question, label, cards, target}, and gains `change` (its number in the store's history) or
// `hasFailed`. Until it has succeeded, it is the `unsaved` of its cards.
const waiting = [];  // the saves that have had no answer
const undoable = [];  // what Ctrl Z takes back, latest last
let queue = Promise.resolve();

function enqueue(step) {
  queue = queue.then(step).catch(reportError);
  return queue;
}

function subjectOf({ranges, cards}) {
  const size = sizeOf(ranges);
  return size === 1 && cards.length ? fileName(cards[0].path) : counted(size, "image");
}

function forgetOnCards(save) {
  for (const card of save.cards) {
    if (card.unsaved === save) card.unsaved = undefined;
  }
}

// Brings the answers of the cards up to date, in the list on show and in any other that is named.
async function refreshCards(otherList) {
  const lists = [...new Set([otherList, page.list, page.viewedList])].filter(Boolean);
  try {
    await Promise.all(lists.map(list => list.refreshAnswers()));
  } catch (error) {
    const retry = () => enqueue(() => refreshCards().then(() => emit("answers")));
    showFailure("refresh", "The labels on this page may be out of date.", error, retry);
  }
}

// Gives a label to the images in some ranges of a list. `question` is its number, and a null label clears one.
export function setLabel({list, ranges, question, label}) {
  const target = JSON.stringify([list.route, ranges, question]);
  const previous = waiting.at(-1);
  if (previous?.target === target && previous.label === label && undoable.at(-1) === previous) return;

  const save = {list, ranges, question, label, target, cards: list.cardsIn(ranges)};
  const shownLabels = save.cards.map(card => card.answers[question].label);
  const ownLabels = waiting.map(earlier => earlier.label);
  for (const card of save.cards) card.unsaved = save;
  waiting.push(save);
  undoable.push(save);
  hideToast(target);
  hideToast("saved");  // Its Undo is for an earlier save.
  emit("answers");

  enqueue(async () => {
    // The server replaces only the labels that the user saw, or that an earlier save of theirs has set since.
    const seen = save.cards.map((card, place) => {
      const present = card.answers[question].label;
      return [card.position, ownLabels.includes(present) ? present : shownLabels[place]];
    });
    await send(save, seen);
    waiting.shift();
    emit("answers");
  });
}

async function send(save, seen) {
  const {list, ranges, question, label} = save;
  try {
    const {change, images} = await requestJson(`${list.route}/label`, {ranges, question, label, seen});
    save.change = change;
    if (label !== null) page.usedLabels.add(label);
    await refreshCards(list);
    forgetOnCards(save);
    reportSaved(save, images);
    emit("saved");
  } catch (error) {
    save.hasFailed = true;
    const what = `Not saved: “${labelName(label, questions[question])}” for ${subjectOf(save)}.`;
    if (error.status === CONFLICT) {
      await refreshCards(list);
      forgetOnCards(save);
      const text = `${what} Someone else has just changed a label there, which is shown now.`;
      showToast(save.target, text, {isError: true, action: {text: "Replace it", run: () => setLabel(save)}});
    } else {
      showFailure(save.target, what, error, () => setLabel(save));
    }
  }
}

function reportSaved(save, images) {
  const subject = subjectOf(save);
  const name = labelName(save.label, questions[save.question]);
  if (save.change === null) {
    if (undoable.includes(save)) undoable.splice(undoable.indexOf(save), 1);
    showToast("saved", `${subject} already had ${save.label === null ? name : `“${name}”`}.`);
    return;
  }
  let text = save.label === null ? `Cleared the label of ${subject}.` : `Labelled ${subject} “${name}”.`;
  if (images > sizeOf(save.ranges)) text += " Exact copies follow.";
  showToast("saved", text, {action: {text: "Undo", run: () => undoSave(save)}});
}

// Takes back one save, once it is over. If it failed, there is nothing in the store to take back.
function undoSave(save) {
  if (undoable.includes(save)) undoable.splice(undoable.indexOf(save), 1);
  enqueue(async () => {
    if (save.change) {
      await sendUndo(save.change);
    } else if (save.hasFailed) {
      forgetOnCards(save);
      hideToast(save.target);
      showToast("saved", "That label was not saved, so nothing was taken back.");
      emit("answers");
    }
  });
}

// Takes back a change of the store's history, by its number.
export function undoChange(change) {
  return enqueue(() => sendUndo(change));
}

async function sendUndo(change) {
  try {
    const {images, changed_since: changedSince} = await requestJson("undo", {change});
    const place = undoable.findIndex(save => save.change === change);
    if (place >= 0) undoable.splice(place, 1);
    await refreshCards();
    let text = `Undone for ${counted(images, "image")}.`;
    if (changedSince) text += ` ${counted(changedSince, "label has", "labels have")} changed again since, and stayed.`;
    showToast("saved", text);
    emit("answers");
    emit("saved");
  } catch (error) {
    showFailure(`undo ${change}`, "Not undone.", error, () => undoChange(change));
  }
}

function onKey(event) {
  const isUndo = event.key === "z" && (event.ctrlKey || event.metaKey) && !event.shiftKey;
  if (!isUndo || event.repeat || isTyping(event)) return;
  event.preventDefault();
  if (undoable.length) undoSave(undoable.at(-1));
  else showToast("saved", "There is nothing to undo here. History has the earlier changes.");
}

export function startLabelling() {
  if (about.read_only) return;
  addEventListener("keydown", onKey);
  addEventListener("beforeunload", event => {
    if (waiting.length) event.preventDefault();
  });
}
