// The tools that tools.json describes. Each gets the whole call, and a signal that fires at its timeout.

/** The model reads its message. Of any other error it learns only the type, since the text may hold secrets. */
export class ToolError extends Error {}

export const tools = {
  async count_words(call) {
    return { words: call.arguments.text.match(/\S+/g)?.length ?? 0 };
  },

  async post_notice(call, signal) {
    if (!process.env.NOTICE_URL) throw new ToolError("No channel is set up, so nothing was posted.");
    const response = await fetch(process.env.NOTICE_URL, {
      method: "POST",
      headers: { "content-type": "application/json" },
      body: JSON.stringify({ text: call.arguments.text }),
      signal,
    });
    if (!response.ok) throw new ToolError(`The channel answered with status ${response.status}.`);
    return "Posted.";
  },
};
