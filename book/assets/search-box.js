// A web server refuses a long address, so a search box sends only the end of a long traceback.
document.addEventListener("formdata", ({ target, formData }) => {
  if (!target.matches("form.bd-search")) return;
  const query = formData.get("q").replace(/[\s^~\u2500-\u257f]+/g, " ").trim();
  formData.set("q", query.slice(-2000));
});
