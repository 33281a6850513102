// The selected images of the list on show, and the bar that labels or downloads them.
import {$, about} from "../common.js";
import {ClassPicker} from "./class_picker.js";
import {download, downloadText} from "./download.js";
import {counted} from "./format.js";
import {setLabel} from "./labelling.js";
import {emit, on, page, questions} from "./state.js";
import {HAS_MOUSE, isTyping, openDialog, singleClick} from "./widgets.js";

let flags = new Uint8Array();  // 1 at each selected position, whether or not its card has loaded
let count = 0;
let anchor = null;  // the position from which a shift-click selects

export function isSelected(position) {
  return flags[position] === 1;
}

export function selectedCount() {
  return count;
}

function mark(start, end, flag) {
  for (let position = start; position < end; position++) count += flag - flags[position];
  flags.fill(flag, start, end);
  emit("selection");
}

// Selects or deselects an image. With `extend`, all from the one clicked last up to this one become like that one.
export function toggle(position, extend) {
  if (extend && anchor !== null) mark(Math.min(anchor, position), Math.max(anchor, position) + 1, flags[anchor]);
  else mark(position, position + 1, 1 - flags[position]);
  anchor = count ? position : null;
}

function selectNone() {
  flags = new Uint8Array(page.list?.total ?? 0);
  count = 0;
  anchor = null;
  emit("selection");
}

// Selects the matches, and nothing below the line.
function selectAll() {
  selectNone();
  mark(0, page.list?.matchCount ?? 0, 1);
}

// Returns the selected positions as [start, end) ranges.
function selectedRanges() {
  const ranges = [];
  let start = flags.indexOf(1);
  while (start >= 0) {
    const gap = flags.indexOf(0, start);
    const end = gap < 0 ? flags.length : gap;
    ranges.push([start, end]);
    start = flags.indexOf(1, end);
  }
  return ranges;
}

function labelSelected(question, label) {
  $("#label-dialog").close();
  if (count) setLabel({list: page.list, ranges: selectedRanges(), question, label});
  selectNone();
}

function drawBar() {
  const matchCount = page.list?.matchCount ?? 0;
  $("#select-all").disabled = !matchCount;
  $("#select-all span").textContent = matchCount ? `Select all ${matchCount.toLocaleString()}` : "Select all";
  $("#selection").hidden = !count;
  $("#selection strong").textContent = `${count.toLocaleString()} selected`;
  $("#download-selected span").textContent = downloadText(count);
  document.body.classList.toggle("selecting", count > 0);
  if (!count) $("#label-dialog").close();
}

function onKey(event) {
  if (isTyping(event) || $("dialog[open]")) return;
  const hasModifier = event.ctrlKey || event.metaKey;
  if (event.key === "Escape") {
    selectNone();
  } else if (event.key === "a" && hasModifier) {
    event.preventDefault();
    selectAll();
  } else if (event.key === "l" && !hasModifier && count && !about.read_only) {
    event.preventDefault();
    $("#label-selected").click();
  }
}

export function startSelection() {
  const picker = new ClassPicker($("#selection-picker"), labelSelected);
  on(["list"], selectNone);
  on(["selection", "cut"], drawBar);
  $("#label-selected").hidden = about.read_only;
  $("#clear-selected").hidden = about.read_only || questions.length > 1;  // The dialog asks for which question.
  $("#select-all").onclick = selectAll;
  $("#deselect").onclick = selectNone;
  $("#label-selected").onclick = () => {
    $("#label-title").textContent = `Label ${counted(count, "image")}`;
    picker.reset();
    openDialog($("#label-dialog"));
    if (HAS_MOUSE) picker.focus();  // A phone's keyboard would cover the classes.
  };
  $("#clear-selected").onclick = singleClick(() => labelSelected(0, null));
  $("#download-selected").onclick = singleClick(() => download(page.list, selectedRanges()));
  addEventListener("keydown", onKey);
}
