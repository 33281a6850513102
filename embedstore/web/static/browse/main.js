// The browsing page. This module starts the others, and loads the list of images that the address asks for.
import {$} from "../common.js";
import {NO_QUERY, navigate, param, queryStringWith} from "./address.js";
import {emptyGrid, startGrid} from "./grid.js";
import {startHeader} from "./header.js";
import {startHistory} from "./history_dialog.js";
import {ImageList} from "./image_list.js";
import {startLabelling} from "./labelling.js";
import {startSelection} from "./selection.js";
import {startSidebar} from "./sidebar.js";
import {emit, on, page} from "./state.js";
import {drawChips, showNotice, startToolbar} from "./toolbar.js";
import {findUpload} from "./uploads.js";
import {followAddress, startViewer} from "./viewer.js";

const BAD_REQUEST = 400;
const LOST_PICTURE = "This address is for a picture that this browser does not have. Drop it here again.";

let wanted = null;  // {key} for the list that is loading or loaded. An answer for an earlier one is ignored.

async function formFromAddress() {
  const form = new FormData();
  for (const name of ["q", "like", "check_all"]) {
    if (param(name).trim()) form.set(name, param(name));
  }
  form.set("filters", param("filters"));
  if (param("picture")) {
    const file = await findUpload(param("picture"));
    if (!file) throw Object.assign(new Error(LOST_PICTURE), {status: BAD_REQUEST});
    form.set("image", file);
  }
  return form;
}

function applyCut(list) {
  const cut = parseFloat(param("cut"));
  list.cut = Math.abs(cut) <= 2 ? cut : list.search?.default_cut;
}

function showLoadFailure(error) {
  emptyGrid();
  $("#message").textContent = "Nothing to show";
  const retry = {text: "Try again", run: () => load(wanted.key)};
  const startAgain = {text: "Show all images", run: () => navigate({...NO_QUERY, filters: ""})};
  showNotice(error.message, error.status >= BAD_REQUEST && error.status < 500 ? startAgain : retry);
}

async function load(key) {
  const thisLoad = {key};
  wanted = thisLoad;
  page.list = null;
  page.viewedList = null;
  emit("list");
  followAddress();
  showNotice("");
  $("#message").textContent = param("check_all") ? "Checking every image…" : "Loading…";
  try {
    const list = await ImageList.load(await formFromAddress());
    if (wanted !== thisLoad) return;
    applyCut(list);
    page.list = list;
  } catch (error) {
    if (wanted === thisLoad) showLoadFailure(error);
    return;
  }
  emit("list");
  followAddress();
}

function onAddress() {
  const key = queryStringWith({open: "", cut: ""});
  if (key !== wanted?.key) {
    load(key);
    return;
  }
  if (page.list?.search) {
    const shownCut = page.list.cut;
    applyCut(page.list);
    if (page.list.cut !== shownCut) emit("cut");
  }
  followAddress();
}

history.scrollRestoration = "manual";  // After the viewer, the page shows the image that was viewed last.
startHeader();
startToolbar();
startSelection();
startGrid();
startViewer();
startLabelling();
startHistory();
on(["address"], onAddress);
emit("address");
startSidebar(drawChips);  // The chips take their titles from its sections.
