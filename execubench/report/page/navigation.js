// Back closes a dialog, and returns from a job to the same place, filter and order.
const dialog = document.getElementById("evidence");
const reading = history.state?.reading ?? { query: "", sorts: {}, scroll: 0 };
history.scrollRestoration = "manual";

// A campaign's jobs are pages of their own, so the place is kept where it survives leaving this one.
function keepPlace() {
  if (dialog.open || document.getElementById("overview").hidden) return;
  reading.scroll = scrollY;
  history.replaceState({ reading }, "");
}

function show(title, ...content) {
  if (!dialog.open) {
    keepPlace();
    history.pushState({ reading, dialog: true }, "");
  }
  dialog.replaceChildren(el("div", {}, action("Close", () => dialog.close(), "plain close"), el("h2", { id: "dialog-title" }, title), content));
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
  dialog.querySelector("button").focus();
}

// From a dialog, the link takes the dialog's place in the history.
function followFromDialog(event) {
  if (!dialog.open || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  history.replaceState({ reading }, "");
  dialog.close();
  location.replace(event.currentTarget.href);
}

dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());
dialog.addEventListener("close", () => !dialog.open && history.state?.dialog && history.back());
addEventListener("popstate", () => dialog.open && dialog.close());
addEventListener("click", (event) => event.target.closest?.("a") && keepPlace(), { capture: true });
addEventListener("scrollend", keepPlace);
