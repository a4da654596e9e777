// The draft's pictures. Each has its place in the draft from the moment that it is chosen until the user removes it,
// even if its file cannot be read.

import { newId } from "./conversation.js";
import { $, button, counted } from "./dom.js";
import { chosen, mostPictures } from "./models.js";
import * as notice from "./notice.js";
import { readPicture } from "./pictures.js";
import { pictureView } from "./render.js";
import { chat, redraw, save } from "./tab.js";

const reading = new Map(); // picture: a promise that it has been read and saved
let queue = Promise.resolve(); // one at a time, since a decoded photo takes 50 MB or more

export const isReading = (picture) => (picture ? reading.has(picture) : reading.size > 0);

export const allRead = (pictures) => Promise.all(pictures.map((picture) => reading.get(picture)));

// Names the files that could not be read, if there are any.
export const whyUnread = (pictures) => pictures.map(({ problem }) => problem).filter(Boolean).join(" ");

async function read(picture, file) {
  if (!reading.has(picture)) return; // it was removed meanwhile
  await readPicture(file).then((url) => (picture.url = url), ({ message }) => (picture.problem = message));
  await save();
  reading.delete(picture);
  redraw();
}

export async function attach(files) {
  const pictures = files.map(({ name }) => ({ id: newId(), name }));
  pictures.forEach((picture, index) => reading.set(picture, (queue = queue.then(() => read(picture, files[index])))));
  chat.draft.pictures.push(...pictures);
  notice.clear("pictures");
  save();
  redraw();
  await allRead(pictures);
  const problem = whyUnread(chat.draft.pictures) || tooMany();
  if (problem) notice.say(problem, { isError: true, about: "pictures" });
}

// The pictures stay attached, since another model may take them.
function tooMany() {
  const card = chosen(), count = chat.draft.pictures.length;
  if (!card || count <= mostPictures(card)) return null;
  const takes = mostPictures(card) ? `up to ${counted(mostPictures(card), "picture")}` : "no pictures";
  return `${card.id} takes ${takes}, and this message has ${count}. Choose another model, or remove ${count - mostPictures(card)}.`;
}

function remove(picture) {
  chat.draft.pictures = chat.draft.pictures.filter((each) => each !== picture);
  reading.delete(picture);
  notice.clear("pictures");
  save();
  redraw();
  $("prompt").focus();
}

export function drawAttachments() {
  $("attach").hidden = !chosen() || !mostPictures(chosen());
  const buttons = chat.draft.pictures.map((picture, index) => {
    const view = button("Remove", () => remove(picture));
    view.prepend(pictureView(picture, index, { isReading: isReading(picture) }));
    return view;
  });
  const focused = [...$("pictures").children].indexOf(document.activeElement);
  $("pictures").replaceChildren(...buttons);
  buttons[focused]?.focus();
}

// Office programs copy a picture of the text along with it, and file managers copy a picture's name.
export function paste(clipboardData, attachFiles) {
  const files = [...clipboardData.files];
  if (!files.length) return;
  if (!clipboardData.types.includes("text/plain")) return void attachFiles(files);
  const steps = [{ label: files.length > 1 ? "Attach them" : "Attach it", run: () => attachFiles(files) }];
  notice.say(`The text was pasted. The clipboard also has ${counted(files.length, "picture")}.`, { steps, about: "pictures" });
}
