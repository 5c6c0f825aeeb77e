// The widget manager typesets its labels through MathJax 2's queue, which MathJax 3 lacks.
// Labels here hold no maths, so a queue that does nothing is enough.
window.addEventListener("DOMContentLoaded", () => {
  window.MathJax = window.MathJax || {};
  window.MathJax.Hub = window.MathJax.Hub || { Queue() {} };
});

// Search fetches each page to quote from it, which a browser forbids under file://.
if (location.protocol === "file:") DOCUMENTATION_OPTIONS.SHOW_SEARCH_SUMMARY = false;
