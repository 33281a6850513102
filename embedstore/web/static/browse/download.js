// Downloads some images of a list as CSV.
import {about, element, request} from "../common.js";
import {counted} from "./format.js";
import {showFailure, showToast} from "./widgets.js";

const BLOB_LIFETIME_MS = 60000;

export function downloadText(count) {
  return `Download ${counted(count, "row")}`;
}

export function sizeOf(ranges) {
  return ranges.reduce((size, [start, end]) => size + end - start, 0);
}

export async function download(list, ranges) {
  const rows = counted(sizeOf(ranges), "row");
  showToast("download", `Downloading ${rows}…`, {stays: true});
  try {
    const response = await request(`${list.route}/csv`, {ranges});
    const href = URL.createObjectURL(await response.blob());  // This throws if the answer breaks off.
    element("a", {href, download: `${about.name}.csv`}).click();
    setTimeout(() => URL.revokeObjectURL(href), BLOB_LIFETIME_MS);
    showToast("download", `Downloaded ${rows}.`);
  } catch (error) {
    showFailure("download", "Nothing was downloaded.", error, () => download(list, ranges));
  }
}
