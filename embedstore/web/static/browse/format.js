// Writes numbers, dates, answers and parts of files for people.
import {NONE, nameOf} from "../common.js";

const DAY = /^\d{4}-\d\d-\d\d$/;
const TIME = /^(\d{4}-\d\d-\d\d) (\d\d:\d\d:\d\d)(?:\.\d+)?(\+00:00)?$/;
const DAY_FORMAT = new Intl.DateTimeFormat(undefined, {dateStyle: "medium", timeZone: "UTC"});
const TIME_FORMAT = new Intl.DateTimeFormat(undefined, {dateStyle: "medium", timeStyle: "short", timeZone: "UTC"});

export function counted(count, noun, plural = `${noun}s`) {
  return `${count.toLocaleString()} ${count === 1 ? noun : plural}`;
}

export function percent(share) {
  return `${Math.floor(100 * share + 1e-6)}%`;  // rounded down, so that nothing below the line seems to reach it
}

export function fileName(path) {
  return path.split("/").pop();
}

export function columnTitle(column) {
  return column.replaceAll("_", " ");
}

// Returns a cell as text. A time with a zone is shown in UTC, in which the filters take it too.
export function readable(value) {
  if (Array.isArray(value)) return value.map(readable).join(", ");
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value !== "string") return JSON.stringify(value);
  if (DAY.test(value) && Number.isFinite(Date.parse(value))) return DAY_FORMAT.format(Date.parse(value));
  const [, day, time, zone] = value.match(TIME) ?? [];
  const moment = Date.parse(`${day}T${time}Z`);
  if (Number.isFinite(moment)) return TIME_FORMAT.format(moment) + (zone ? " UTC" : "");
  return value;
}

export function answerName(answer, question) {
  if (answer.prediction !== null) return nameOf(answer.prediction, question.names);
  if (!question.hasClasses) return "no label";
  if (answer.answered_by === "user") return nameOf(NONE);
  return answer.reason ?? "not sure";
}

export function labelName(label, question) {
  return label === null ? "no label" : nameOf(label, question.names);
}

export function strengthText(strength, search) {
  return `${percent(Math.max(0, strength))} ${search.is_text ? "match" : "alike"}`;
}

// Describes the moment of a video, the page of a document or the box in an image that a card is. Null for a whole file.
export function partOfFile(card) {
  if (!card.fragment) return null;
  const [kind, value] = card.fragment.split("=");
  if (kind === "t") return {icon: "video", text: clockTime(Number(value)), whole: "All moments of this video"};
  if (kind === "page") return {icon: "page", text: `page ${value}`, whole: "All pages of this file"};
  return {icon: "picture", text: "box", whole: "All boxes of this image"};
}

// Returns 1:02:03 or 2:03.5 for some seconds.
function clockTime(seconds) {
  const tenths = Math.round(10 * seconds);
  const hours = Math.floor(tenths / 36000);
  const minutes = Math.floor(tenths / 600) % 60;
  const rest = (tenths % 600) / 10;
  const padded = number => (number < 10 ? `0${number}` : number);
  return hours ? `${hours}:${padded(minutes)}:${padded(rest)}` : `${minutes}:${padded(rest)}`;
}
