// A chat as plain data.
//
// A picture is { id, name, url }. It has no url while its file is being read, if that gave a `problem`, or if it was not saved.
// A reply has `isUnfinished` until its last token, and the attempts that Retry replaced in `earlier`.

// crypto.randomUUID is missing on plain HTTP beyond localhost.
export const newId = () => crypto.getRandomValues(new Uint32Array(3)).join("-");

export function newChat(settings = {}) {
  return {
    id: newId(),
    clock: {}, // a version vector: for each page load that changed the chat, the number of its last change
    updated: 0,
    messages: [],
    draft: { text: "", pictures: [] },
    settings: { model: "", system: "", temperature: "0.7", max_tokens: "", ...settings },
    inheritedSystem: settings.system ?? "",
    previous: null, // the id of the chat that New chat put aside for this one
    isCopy: false,
    leftOut: null, // { model, messages, pictures }: how many first messages, and which pictures, that model is not sent
    mostBytes: null, // of a request, once a proxy has refused a larger one
  };
}

// Whether version `clock` has every change of version `other`.
export const includes = (clock, other) => Object.entries(other).every(([page, count]) => clock[page] >= count);

export const picturesIn = (messages) => messages.flatMap(({ pictures = [] }) => pictures);
export const picturesOf = (chat) => picturesIn([...chat.messages, chat.draft]);
export const textOf = (chat) => JSON.stringify(chat, (key, value) => (key === "url" ? undefined : value));
export const hasDraft = ({ draft }) => Boolean(draft.text.trim() || draft.pictures.length);
export const isBlank = (chat) => !chat.messages.length && !hasDraft(chat) && chat.settings.system === chat.inheritedSystem;

export function titleOf(chat) {
  const texts = [...chat.messages.map(({ content }) => content), chat.draft.text, chat.settings.system];
  const text = texts.find((each) => each.trim()) ?? "Pictures";
  return [...text.trim().slice(0, 200).replace(/\s+/g, " ")].slice(0, 80).join("");
}

export function prependToDraft({ draft }, { text, pictures = [] }) {
  draft.text = [text, draft.text].filter(Boolean).join("\n\n");
  draft.pictures.unshift(...pictures);
}

// Undoes a request that got no word of reply, and says whether there was one. A retry gives way to the attempt before
// it. A message returns to the draft, in front of whatever has been typed since.
export function takeBack(chat) {
  const reply = chat.messages.at(-1);
  if (!reply?.isUnfinished || reply.content || reply.thinking) return false;
  chat.messages.pop();
  if (reply.earlier?.length) {
    chat.messages.push({ ...reply.earlier.at(-1), earlier: reply.earlier.slice(0, -1) });
  } else {
    const { content, pictures } = chat.messages.pop();
    prependToDraft(chat, { text: content, pictures });
  }
  return true;
}

export function leftOutFor({ leftOut }, model) {
  return leftOut && leftOut.model === model ? leftOut : { model, messages: 0, pictures: [] };
}

export function asMarkdown(chat) {
  const section = (title, text, pictures = []) => {
    const images = pictures.map(({ url }, index) => (url ? `![Picture ${index + 1}](${url})` : "(A picture is missing.)"));
    return text || images.length ? [`## ${title}`, ...images, text].filter(Boolean) : [];
  };
  const reply = (title, { thinking, content }) => [...section(`${title}, thinking`, thinking), ...section(title, content)];
  const turn = (message) =>
    message.role === "user"
      ? section("You", message.content, message.pictures)
      : [...(message.earlier ?? []).flatMap((attempt) => reply("Earlier attempt", attempt)), ...reply("Reply", message)];
  const draft = section("Not sent yet", chat.draft.text, chat.draft.pictures);
  return `${[...section("System prompt", chat.settings.system), ...chat.messages.flatMap(turn), ...draft].join("\n\n")}\n`;
}
