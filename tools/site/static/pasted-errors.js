// Sphinx finds only pages that hold every word of a query, and a pasted error has words of its own:
// shapes, layer names, paths. For a long query, search for the words of the page that matches it best.
// Sphinx calls this function, if it exists, in place of its own.
var splitQuery = (query) => {
  const words = query.split(/[^\p{Letter}\p{Number}_]+/u).filter(Boolean);
  if (words.length < 5) return words;

  const { terms, titleterms, docnames } = Search._index;
  const stemmer = new Stemmer();
  const pagesWith = (word) => {
    const stem = stemmer.stemWord(word.toLowerCase());
    return new Set([terms, titleterms].flatMap((index) => (Object.hasOwn(index, stem) ? index[stem] : [])));
  };
  const scores = docnames.map(() => 0);
  for (const word of new Set(words)) {
    const pages = pagesWith(word);
    for (const page of pages) scores[page] += 1 / pages.size; // a rare word says more
  }
  const best = scores.indexOf(Math.max(...scores));
  return words.filter((word) => pagesWith(word).has(best));
};

// Among equal matches a lesson comes first, and the earliest lesson before later ones that refer to it.
var Scorer = {
  objNameMatch: 11, objPartialMatch: 6, objPrio: {}, objPrioDefault: 0,
  title: 15, partialTitle: 7, term: 5, partialTerm: 2,
  score: ([page, , , , score]) => (/^notebooks\/0[1-8]/.test(page) ? score + 100 : score),
};
