// Replaces the page's content every few seconds. It keeps the reader's place, and says so when it cannot.
"use strict";

const EVERY_MS = 5000;

async function refresh() {
  try {
    if (document.hidden || !getSelection().isCollapsed) return;
    const reply = await fetch(location.pathname, { signal: AbortSignal.timeout(2 * EVERY_MS) });
    if (!reply.ok) throw new Error(reply.statusText);
    const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
    for (const open of document.querySelectorAll("details[open]")) {
      fresh.getElementById(open.id)?.setAttribute("open", "");
    }
    document.querySelector("main").replaceWith(fresh.querySelector("main"));
    document.body.dataset.refreshed = new Date().toISOString();
  } catch {
    document.getElementById("stale").hidden = false;
  } finally {
    setTimeout(refresh, EVERY_MS);
  }
}

setTimeout(refresh, EVERY_MS);
