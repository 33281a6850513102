// The sidebar: a section for each question and column, with counts that follow the search and the other filters.
import {$, element, nameOf, requestJson} from "../common.js";
import {filtersOn} from "./address.js";
import {columnTitle, fileName, readable} from "./format.js";
import {RangeFacet} from "./range_facet.js";
import {on, page, questions} from "./state.js";
import {ValuesFacet} from "./values_facet.js";
import {hideToast, icon, showFailure} from "./widgets.js";

const PAUSE_MS = 150;  // after typing or sliding, before the counts are asked for
const FIXED_NAMES = {true: "yes", false: "no"};

// By column: {title, details, facet, latestRequest}. A facet has a `node`, `request()`, `draw(counts)` and `sync()`.
const sections = new Map();
let pauseTimer;

export function titleOf(column) {
  return sections.get(column)?.title ?? columnTitle(column);
}

// Returns how a value of a column is shown. Null stands for the empty cells.
export function valueName(column, value) {
  const question = questions.find(candidate => candidate.column === column);
  if (question && value === null) return question.hasClasses ? "no class" : "no label";
  if (question) return nameOf(value, question.names);
  if (value === null) return "no value";
  if (value === "") return "(blank)";
  if (column === "file_uri") return fileName(`${value}`);
  return Object.hasOwn(FIXED_NAMES, value) ? FIXED_NAMES[value] : readable(value);
}

// Asks for the counts of those sections that are unfolded, and draws them.
async function refresh(wanted = [...sections.values()]) {
  const {list} = page;
  const unfolded = wanted.filter(section => section.details.open);
  if (!list || !unfolded.length) return;
  const request = {cut: list.cut, facets: unfolded.map(section => section.facet.request())};
  for (const section of unfolded) {
    section.latestRequest = request;
    section.details.ariaBusy = "true";
  }
  try {
    const counts = await requestJson(`${list.route}/counts`, request);
    if (list !== page.list) return;
    hideToast("counts");
    for (const {facet, details} of unfolded.filter(section => section.latestRequest === request)) {
      facet.draw(counts[facet.column]);
      details.ariaBusy = "false";
    }
    if (!questions[0].hasClasses) {
      for (const [label] of counts[questions[0].column]?.values ?? []) page.usedLabels.add(label);
    }
  } catch (error) {
    if (list === page.list) showFailure("counts", "The counts are out of date.", error, refresh);
  }
}

// Refreshes after a pause. Whatever is marked as busy by then is counted, so no earlier call is lost.
function refreshSoon(wanted = [...sections.values()]) {
  for (const {details} of wanted) details.ariaBusy = "true";
  clearTimeout(pauseTimer);
  const isBusy = section => section.details.ariaBusy === "true";
  pauseTimer = setTimeout(() => refresh([...sections.values()].filter(isBusy)), PAUSE_MS);
}

function addSection({column, title, kind, is_open}) {
  const section = {title: columnTitle(title)};
  if (kind === "values") {
    const recount = () => refreshSoon([section]);
    section.facet = new ValuesFacet(column, section.title, value => valueName(column, value), recount);
  } else {
    section.facet = new RangeFacet(column, section.title, kind);
  }
  const summary = element("summary", {}, element("h3", {textContent: section.title}), icon("down"));
  section.details = element("details", {open: is_open || filtersOn(column).length > 0}, summary, section.facet.node);
  section.details.dataset.column = column;
  summary.onclick = () => refreshSoon([section]);
  sections.set(column, section);
  $("#facets").append(section.details);
}

function syncWithAddress() {
  for (const [column, {details, facet}] of sections) {
    details.classList.toggle("filtered", filtersOn(column).length > 0);
    facet.sync();
  }
}

// Builds the sidebar, and then calls `onReady`.
export async function startSidebar(onReady) {
  try {
    (await requestJson("facets")).forEach(addSection);
  } catch (error) {
    showFailure("facets", "The filters did not load.", error, () => startSidebar(onReady));
    return;
  }
  on(["address"], syncWithAddress);
  on(["list"], () => {
    for (const {details} of sections.values()) details.ariaBusy = "true";
    refresh();
  });
  on(["cut", "saved"], refreshSoon);
  syncWithAddress();
  refresh();
  onReady();
}
