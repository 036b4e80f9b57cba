// A site that was not told its address knows it only here. Without scripts, the commands work in its folder.
const here = new URL(".", location.href).href.replace(/\/$/, "");
for (const site of document.querySelectorAll(".here")) {
  site.textContent = here.replace(/[^\w.~%+@:\/\[\]-]/g, (it) => "%" + it.charCodeAt(0).toString(16));
}
for (const button of document.querySelectorAll("button")) {
  const command = button.previousElementSibling;
  button.hidden = !navigator.clipboard;
  button.onclick = async () => {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
}
