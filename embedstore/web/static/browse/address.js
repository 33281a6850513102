// The page's address holds all that it shows, so that Back, a reload and a shared link show the same.
//   q, like, picture  the query: a text, the uri of a stored image, or the id of an upload
//   check_all         look at every image for the text, however many there are
//   filters           JSON, as in the API
//   cut               the least strength of a match, if the user has moved the line
//   open              the uri of the image in the viewer
import {emit} from "./state.js";

export const NO_QUERY = {q: "", like: "", picture: "", check_all: "", cut: ""};

export function param(name) {
  return new URLSearchParams(location.search).get(name) ?? "";
}

// Returns the address's query string with those parameters changed. An empty value removes one.
export function queryStringWith(changes) {
  const params = new URLSearchParams(location.search);
  for (const [name, value] of Object.entries(changes)) {
    if (value === "") params.delete(name);
    else params.set(name, value);
  }
  return params.size ? `?${params}` : "";
}

// Goes to another view, from which Back returns.
export function navigate(changes, state = null) {
  history.pushState(state, "", location.pathname + queryStringWith({open: "", ...changes}));
  emit("address");
}

// Notes in the address what the page already shows.
export function amend(changes) {
  history.replaceState(history.state, "", location.pathname + queryStringWith(changes));
}

// Returns the filters. If they are damaged, there are none here, and the server says what is wrong with them.
export function filters() {
  try {
    return JSON.parse(param("filters")).filter(filter => filter?.column && filter.op);
  } catch {
    return [];
  }
}

export function filtersOn(column) {
  return filters().filter(filter => filter.column === column);
}

// Replaces a column's filters that have one of those operators.
export function setFilters(column, operators, replacements) {
  const kept = filters().filter(filter => filter.column !== column || !operators.includes(filter.op));
  const all = [...kept, ...replacements.map(filter => ({column, ...filter}))];
  navigate({filters: all.length ? JSON.stringify(all) : ""});
}

addEventListener("popstate", () => emit("address"));
