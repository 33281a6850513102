// Loads screens, saves labels and undoes them. These steps run one at a time, in the order of the user's actions.
import {$, requestJson, showError, showMessage} from "../common.js";
import {draw, showNewScreen} from "./drawing.js";
import {SKIP, screen} from "./screen.js";

let queue = Promise.resolve();
let pendingScreenChanges = 0;
let failureCount = 0;
// For each attempt to save: the screen, its cards' earlier states, and whether the store has taken the attempt.
const undoStack = [];

function enqueue(step) {
  queue = queue
    .then(step)
    .catch(error => {
      failureCount += 1;
      showError(error.message);
    })
    .then(draw);
  return queue;
}

// While this is true no key labels anything, since it would be about a screen that is leaving or not yet seen.
export function isScreenChanging() {
  return pendingScreenChanges > 0;
}

async function enqueueScreenChange(step) {
  pendingScreenChanges += 1;
  document.body.classList.add("busy");
  await enqueue(step);
  pendingScreenChanges -= 1;
  document.body.classList.toggle("busy", isScreenChanging());
}

export function hasUnsavedWork() {
  return screen.cards.some(card => card.unsaved !== undefined || card.pending.length);
}

// ---- What the user can do

// Saves a decision that was made now. The card shows it at once, and as saved only once the server has said so.
export function decide(card, label) {
  const position = screen.position;
  card.pending.push(label);
  enqueue(async () => {
    try {
      const wouldUndoColleague = label === SKIP && card.labelledElsewhere;
      if (!wouldUndoColleague) await save([{card, label}], position);
    } catch (error) {
      if (!error.labels) card.unsaved = label;
      throw error;
    } finally {
      card.pending.shift();
    }
  });
}

// Saves the decisions, and any that failed before, and loads the next screen.
export function confirm(decisions) {
  const failuresSeen = failureCount;
  return enqueueScreenChange(async () => {
    if (failureCount > failuresSeen) return;  // An earlier save has failed since, and the user must see that first.
    const retries = screen.cards.filter(card => card.unsaved !== undefined).map(card => ({card, label: card.unsaved}));
    if (decisions.length || retries.length) await save([...retries, ...decisions], screen.position);
    await loadScreen(screen.view);
  });
}

export function openView(view) {
  return enqueueScreenChange(async () => {
    if (hasUnsavedWork()) throw new Error("Some labels are not saved. Confirm this screen to try again, or undo them.");
    await loadScreen(view);
  });
}

export function undo() {
  return enqueueScreenChange(takeBackLastAttempt);
}

// ---- The steps

async function loadScreen(view) {
  showMessage("Choosing the images…");
  const skipped = screen.cards.filter(card => card.saved === SKIP).map(card => card.uri);
  const {cards, status} = await requestJson(view, {skipped});
  Object.assign(screen, {view, cards: cards.map(card => newCard(card, view)), position: 0});
  $("#status").textContent = status;
  showMessage("");
  showNewScreen();
}

function newCard(card, view) {
  return {...card, pending: [], doubted: view === "suspects" ? card.label : undefined};
}

// Saves a list of {card, label}. Skipping a card takes back the label that was saved for it.
async function save(decisions, position) {
  const attempt = {
    screen: {...screen, position},
    earlier: decisions.map(({card}) => ({...card, card})),
    isStored: false,
  };
  undoStack.push(attempt);
  await store(decisions.map(({card, label}) => ({card, saved: label, kept: label === card.doubted})));
  attempt.isStored = true;
}

// Brings the store, and then the cards, to a list of {card, saved, kept, unsaved, labelledElsewhere}.
async function store(states) {
  const changes = states
    .filter(({card, saved}) => saved || card.saved)
    .map(({card, saved, kept}) => ({uri: card.uri, label: saved || card.given, replaces: card.label, kept}));
  const stored = await postChanges(changes, states.map(({card}) => card));
  for (const {card, saved, kept, unsaved, labelledElsewhere} of states) {
    Object.assign(card, {saved, kept, unsaved, labelledElsewhere});
    if (card.uri in stored) card.label = stored[card.uri];
  }
}

// Sends changes, and returns the new labels by uri. After a conflict, the cards take the labels that are stored.
async function postChanges(changes, cards) {
  if (!changes.length) return {};
  try {
    return await requestJson("labels", changes);
  } catch (error) {
    if (error.labels) {
      for (const card of cards.filter(card => card.uri in error.labels)) adoptLabel(card, error.labels[card.uri]);
      error.message += " Their labels are shown now.";
    }
    throw error;
  }
}

function adoptLabel(card, label) {
  Object.assign(card, {label, saved: label ?? undefined, unsaved: undefined, labelledElsewhere: Boolean(label)});
}

// Takes back the user's last action and nothing else, also if that action failed.
async function takeBackLastAttempt() {
  const attempt = undoStack.at(-1);
  if (!attempt) return showMessage("There is nothing to undo.");
  if (attempt.isStored && attempt.earlier.some(({card}) => card.labelledElsewhere)) {
    undoStack.pop();
    throw new Error("That cannot be undone, because someone else has labelled the image too.");
  }
  if (attempt.isStored) await store(attempt.earlier);
  else for (const {card, unsaved} of attempt.earlier) card.unsaved = unsaved;

  undoStack.pop();
  Object.assign(screen, attempt.screen);
  showNewScreen();
  showMessage(attempt.isStored ? "Undone." : "That had not been saved, so the store is as it was.");
  if (attempt.isStored) $("#status").textContent = (await requestJson("status", {})).status;
}
