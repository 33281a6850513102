// Shows one image at a time, with its answers and columns. Only the user moves it on: no answer of the server does.
import {$, LARGE_SIDE, THUMBNAIL_SIDE, about, element, pictureUrl} from "../common.js";
import {NO_QUERY, amend, navigate, param} from "./address.js";
import {ClassPicker} from "./class_picker.js";
import {answerName, columnTitle, fileName, labelName, partOfFile, percent, readable, strengthText} from "./format.js";
import {ImageList} from "./image_list.js";
import {setLabel} from "./labelling.js";
import {on, page, questions} from "./state.js";
import {icon, isTyping, openDialog, showFailure, showToast, singleClick} from "./widgets.js";

const MIN_SWIPE = 48;  // pixels
const LOAD_AHEAD = 20;  // The next page of the list is loaded when so few images are left.
const STEP_KEYS = {ArrowLeft: -1, ArrowRight: 1};
const FROM_GRID = "opened from the grid";  // the state of a history entry that closing the viewer takes back

let card = null;  // the one on show, of `page.viewedList`
let picker;
let afterClosing = () => {};

// ---- Opening and closing

// Opens a card of the list on show. `onClose` is given the card that was viewed last.
export function viewCard(chosen, onClose) {
  afterClosing = onClose;
  navigate({open: chosen.uri}, FROM_GRID);
}

// Shows the image that the address names, or closes the viewer if it names none.
export async function followAddress() {
  const uri = param("open");
  if (!uri || !page.list) {
    card = null;
    $("#viewer").close();
    return;
  }
  const loaded = page.list.cards.find(candidate => candidate.uri === uri);
  if (loaded) {
    show(page.list, loaded);
    return;
  }
  try {
    const form = new FormData();
    form.set("filters", JSON.stringify([{column: "uri", op: "=", value: uri}]));
    const single = await ImageList.load(form);
    if (param("open") !== uri) return;
    if (single.total) show(single, single.cards[0]);
    else showToast("open", `${fileName(uri)} is no longer in the collection.`, {isError: true});
  } catch (error) {
    showFailure("open", `${fileName(uri)} could not be opened.`, error, followAddress);
  }
}

function onClosed() {
  const isByUser = card !== null && !$("#viewer").open;
  if (!isByUser) return;
  afterClosing(card);
  card = null;
  if (history.state === FROM_GRID) history.back();
  else amend({open: ""});
}

// ---- Drawing

function show(list, chosen) {
  page.viewedList = list;
  card = chosen;
  const place = list.cards.indexOf(card);
  $("#frame-area").replaceChildren(makeFrame(list));
  $("#place").textContent = placeText(list);
  $("#panel h2").textContent = fileName(card.path);
  $("#panel h2").title = card.path;
  picker.reset();
  drawAnswers();
  drawFields();
  drawArrows();
  openDialog($("#viewer"));

  if (list.cards[place + 1]) new Image().src = pictureUrl(list.cards[place + 1].uri, LARGE_SIDE);
  if (!list.isFullyLoaded && place >= list.cards.length - LOAD_AHEAD) loadAhead(list);
}

function loadAhead(list) {
  list.loadMore().catch(error => showFailure("cards", "No more images could be loaded.", error, () => loadAhead(list)));
}

// Returns new elements for each image, since a reused one would show the last picture until this one has loaded.
function makeFrame(list) {
  const small = element("img", {src: pictureUrl(card.uri, THUMBNAIL_SIDE), alt: "", draggable: false});
  const large = element("img", {src: pictureUrl(card.uri, LARGE_SIDE), alt: card.path, draggable: false});
  const frame = element("div", {className: "frame"}, small, large);
  const setRatio = ratio => frame.style.setProperty("--ratio", ratio);
  setRatio(card.width / card.height || 1);
  large.onload = () => setRatio(large.naturalWidth / large.naturalHeight);
  large.onerror = () => frame.replaceChildren(element("p", {textContent: "This picture can no longer be read."}));

  if (card.box && list.search.is_text && card.position < list.matchCount) {
    const [left, top, right, bottom] = card.box;
    const outline = element("i", {className: "box", title: "The part that matches best"});
    outline.style.inset = [top, 1 - right, 1 - bottom, left].map(share => `${100 * share}%`).join(" ");
    frame.append(outline);
  }
  const part = partOfFile(card);
  if (part) frame.append(element("span", {className: "badge part"}, icon(part.icon), part.text));
  return frame;
}

function placeText(list) {
  if (list !== page.list) return "";
  const number = card.position + 1;
  let place = `${number.toLocaleString()} of ${list.matchCount.toLocaleString()}`;
  if (number > list.matchCount) place = "Below the line";
  return list.search ? `${place} · ${strengthText(card.strength, list.search)}` : place;
}

function drawArrows() {
  if (!card) return;
  // They are not `disabled`, which would drop the focus and with it the keys.
  $("#previous").ariaDisabled = `${card === page.viewedList.cards[0]}`;
  $("#next").ariaDisabled = `${card === page.viewedList.cards.at(-1)}`;
}

// Returns an answer's name, a note on where it comes from, and the class of both.
function describeAnswer(answer, number) {
  const question = questions[number];
  if (card.unsaved?.question === number) {
    const name = labelName(card.unsaved.label, question);
    return card.unsaved.hasFailed ? [name, "not saved", "failed"] : [name, "saving…", ""];
  }
  const name = answerName(answer, question);
  if (answer.answered_by === "user") return [name, "labelled", "by-user"];
  if (!question.hasClasses) return [name, "", ""];
  return [name, answer.probability === null ? "predicted" : `predicted, ${percent(answer.probability)}`, ""];
}

function drawAnswers() {
  if (!card) return;
  $("#answers").replaceChildren(...card.answers.flatMap((answer, number) => {
    const [name, note, className] = describeAnswer(answer, number);
    const parts = [element("strong", {textContent: name, title: name}), element("small", {textContent: note})];
    return [element("dt", {textContent: columnTitle(questions[number].title)}), element("dd", {className}, ...parts)];
  }));
  picker.showAnswers(card.answers);
}

function drawFields() {
  const fields = card.fields.filter(([name]) => !questions.some(question => question.name === name));
  card.answers.forEach(({label, answered_by: answeredBy}, number) => {
    // Such as a folder's name, which is stored but is not taken as the answer.
    if (label !== null && answeredBy === "model") fields.unshift([`stored ${questions[number].name}`, label]);
  });
  if (card.width) fields.push(["pixels", `${card.width} × ${card.height}`]);
  fields.push(["path", card.path]);
  $("#fields").replaceChildren(...fields.flatMap(([name, value]) => {
    return [element("dt", {textContent: columnTitle(name)}), element("dd", {textContent: readable(value)})];
  }));

  const part = partOfFile(card);
  $("#whole-file").hidden = !part || !card.file_uri;
  if (!part) return;
  const filters = JSON.stringify([{column: "file_uri", op: "in", value: [card.file_uri]}]);
  Object.assign($("#whole-file"), {textContent: part.whole, onclick: () => navigate({...NO_QUERY, filters})});
}

// ---- Actions

function step(direction) {
  const {cards} = page.viewedList;
  const neighbour = card && cards[cards.indexOf(card) + direction];
  if (!neighbour) return;
  show(page.viewedList, neighbour);
  amend({open: neighbour.uri});
  if (!$("#viewer").contains(document.activeElement)) $("#stage").focus();
}

function labelCard(question, label) {
  if (card) setLabel({list: page.viewedList, ranges: [[card.position, card.position + 1]], question, label});
  $("#stage").focus();  // so that the arrows work again, and Enter or Space does not press the button once more
}

function onKey(event) {
  if (!$("#viewer").open || isTyping(event) || event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.key in STEP_KEYS) {
    step(STEP_KEYS[event.key]);
  } else if (about.read_only || event.repeat) {
    return;
  } else if (/^[1-9]$/.test(event.key)) {
    picker.pickByKey(Number(event.key));
  } else if (event.key === "l" || event.key === "/") {
    picker.focus();
  } else {
    return;
  }
  event.preventDefault();
}

function followSwipes(area) {
  let start = null;
  area.onpointerdown = event => start = event.isPrimary ? event : null;  // Two fingers zoom.
  area.onpointerup = event => {
    if (!start) return;
    const across = event.clientX - start.clientX;
    const down = event.clientY - start.clientY;
    start = null;
    if (Math.abs(across) >= Math.max(MIN_SWIPE, Math.abs(down))) step(-Math.sign(across));
  };
}

export function startViewer() {
  picker = new ClassPicker($("#viewer-picker"), labelCard, {hasKeys: true});
  $("#viewer-picker").hidden = about.read_only;
  on(["cards"], drawArrows);
  on(["answers"], drawAnswers);
  on(["saved"], () => card && drawFields());
  $("#viewer").addEventListener("close", onClosed);
  $("#close-viewer").onclick = singleClick(() => $("#viewer").close());
  $("#previous").onclick = () => step(-1);
  $("#next").onclick = () => step(1);
  $("#like").onclick = singleClick(() => navigate({...NO_QUERY, like: card.uri}));
  addEventListener("keydown", onKey);
  followSwipes($("#frame-area"));
}
