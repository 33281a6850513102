// A list of images that the server has found and keeps. Everything the user does names positions in one such list.
import {requestJson} from "../common.js";
import {emit} from "./state.js";

export class ImageList {
  cards = [];  // those that have loaded, in order
  #end = 0;  // the position up to which they have been asked for
  #loading = null;

  // `form` has the filters, and for a search the query.
  static async load(form) {
    const isSearch = ["q", "like", "image"].some(name => form.has(name));
    return new ImageList(await requestJson(isSearch ? "search" : "results", form));
  }

  constructor(answer) {
    this.route = `results/${answer.id}`;
    this.total = answer.total;
    this.collectionSize = answer.collection_size;
    this.search = answer.search;  // null without a query
    this.cut = this.search?.default_cut;
    this.#add(answer);
  }

  // The number of images above the line. Without a search, that is all of them.
  get matchCount() {
    if (!this.search) return this.total;
    return this.search.steps.findLast(([strength]) => strength >= this.cut)?.[1] ?? 0;
  }

  // Whether a text may have matches that the search has not looked at.
  get mayHaveMoreMatches() {
    if (!this.search?.is_text || this.total === this.search.passing) return false;
    return !this.search.is_scanned || this.cut < this.search.default_cut;
  }

  get isFullyLoaded() {
    return this.#end >= this.total;
  }

  // Loads the next page, unless that is under way.
  loadMore() {
    this.#loading ??= requestJson(`${this.route}/cards`, {start: this.#end})
      .then(answer => {
        this.#add(answer);
        emit("cards");
      })
      .finally(() => this.#loading = null);
    return this.#loading;
  }

  // Returns the loaded cards in some [start, end) ranges of positions.
  cardsIn(ranges) {
    return this.cards.filter(({position}) => ranges.some(([start, end]) => start <= position && position < end));
  }

  async refreshAnswers() {
    await this.#loading?.catch(() => {});  // A page on its way may have been read before the change.
    const answers = await requestJson(`${this.route}/answers`, {end: this.#end});
    for (const card of this.cards) card.answers = answers[card.position] ?? card.answers;
  }

  #add({cards, end}) {
    this.cards.push(...cards);
    this.#end = end;
  }
}
