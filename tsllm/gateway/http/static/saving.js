// Tells the user what the browser has not saved, and asks before the page closes on it.

import { isReading } from "./attachments.js";
import { isBlank } from "./conversation.js";
import { $, counted } from "./dom.js";
import * as store from "./store.js";
import { chat } from "./tab.js";

const COPIED = "Another tab has changed this chat, so this tab goes on with a copy. Both are under Chats.";

let opened = null; // { chat, id }, where the id is the one that it had when it was first drawn

const atRisk = () => store.risks().filter((risk) => !isBlank(risk.chat));

function warning(risks, own) {
  const isFull = risks[0].error.name === "QuotaExceededError", others = risks.length - Boolean(own);
  const lost = [own && (own.isTextSafe ? "pictures of this chat" : "this chat"), others && `parts of ${counted(others, "other chat")}`];
  const step = isFull ? "To make room, download and delete old chats under Chats." : "Allow this site to store data.";
  const cause = `The browser's storage is ${isFull ? "full" : "off or failing"}`;
  return `${cause}, so closing this page would lose ${lost.filter(Boolean).join(" and ")}. ${step}`;
}

export function drawSaving() {
  if (opened?.chat !== chat) opened = { chat, id: chat.id };
  const risks = atRisk().filter(({ error }) => error), own = risks.find((risk) => risk.chat === chat);
  const text = risks.length ? warning(risks, own) : opened.id === chat.id ? "" : COPIED;
  if ($("saving-text").textContent !== text) $("saving-text").textContent = text; // or a screen reader would repeat it
  $("saving-text").className = risks.length ? "error" : "";
  $("download").hidden = !own;
}

export function beforeUnload(event) {
  store.backUpAll();
  if (atRisk().length || isReading()) event.preventDefault();
}
