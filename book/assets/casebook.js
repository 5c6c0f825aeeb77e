// The widget manager typesets its labels through MathJax 2's queue, which MathJax 3 lacks.
// Labels here hold no maths, so a queue that does nothing is enough.
window.addEventListener("DOMContentLoaded", () => {
  window.MathJax = window.MathJax || {};
  window.MathJax.Hub = window.MathJax.Hub || { Queue() {} };
});

// Search fetches each page to quote from it, which a browser forbids under file://.
if (location.protocol === "file:") DOCUMENTATION_OPTIONS.SHOW_SEARCH_SUMMARY = false;

// Nor does it download a file:// link, so there the link saves the copy that it carries.
window.addEventListener("DOMContentLoaded", () => {
  const link = document.querySelector("a[data-notebook]");
  if (!link || location.protocol !== "file:") return;
  link.download = decodeURIComponent(link.href.split("/").pop());
  link.href = `data:application/x-ipynb+json;base64,${link.dataset.notebook}`;
});
