// Sphinx finds only pages that hold every word of a query, and a pasted error has words of its own: shapes,
// layer names, paths. If the query contains one of LESSON_OF's phrases (see conf.py), search for that alone,
// and put its lesson first. Sphinx uses these two globals, if they exist, in place of its own.
const wordsOf = (text) => text.toLowerCase().match(/[\p{Letter}\p{Number}_]+/gu) ?? [];
let pastedPhrase;

var splitQuery = (query) => {
  const text = wordsOf(query).join(" ");
  pastedPhrase = Object.keys(LESSON_OF).find((phrase) => text.includes(wordsOf(phrase).join(" ")));
  return wordsOf(pastedPhrase ?? query);
};

var Scorer = {
  objNameMatch: 11, objPartialMatch: 6, objPrio: {}, objPrioDefault: 0,
  title: 15, partialTitle: 7, term: 5, partialTerm: 2,
  score: ([page, , , , score]) => (page === LESSON_OF[pastedPhrase] ? score + 100 : score),
};
