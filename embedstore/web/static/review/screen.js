// What the review page shows, and which classes its keys stand for.
import {classNames} from "../common.js";

export const SKIP = "";  // stands for the label of a card that was skipped
const MAX_CHOICES = 9;  // one for each of the keys 1 to 9

// Besides its uri, path and choices, a card has:
//   label              the label in the store
//   given              that label when the screen was loaded, if it was given on this server's pages
//   doubted            among the labels that may be wrong, that label
//   saved              what this tab has saved for it, or SKIP
//   kept               whether that kept a doubtful label
//   pending            the decisions about it that are on their way to the server
//   unsaved            what this tab failed to save
//   figure             its element
//   seen               whether its picture has been inside the window
//   labelledElsewhere  whether a colleague's label turned up in a conflict
export const screen = {view: "suggested", cards: [], position: 0};

export function currentCard() {
  return screen.cards[screen.position];
}

export function isUndecided(card) {
  return card.saved === undefined && card.unsaved === undefined && !card.pending.length;
}

// A digit that starts a class's name is typed into the search field, and labels nothing.
export function startsAClassName(key) {
  return [...classNames.values()].some(name => name.startsWith(key));
}

// Returns the classes that the number keys stand for. With nine classes or fewer, each class keeps its number.
export function choices(query) {
  const likeliest = currentCard()?.choices ?? [];
  const typed = query.normalize().trim().toLowerCase();
  if (!typed) return classNames.size <= MAX_CHOICES ? [...classNames.keys()] : likeliest.slice(0, MAX_CHOICES);

  const likeliestFirst = [...new Set([...likeliest, ...classNames.keys()])];
  return likeliestFirst
    .filter(id => `${classNames.get(id)} ${id}`.normalize().toLowerCase().includes(typed))
    .sort((a, b) => matchRank(a, typed) - matchRank(b, typed))
    .slice(0, MAX_CHOICES);
}

// Ranks a whole name before the start of one, and that before any other match.
function matchRank(id, typed) {
  const name = classNames.get(id).toLowerCase();
  if (name === typed) return 0;
  return name.startsWith(typed) ? 1 : 2;
}
