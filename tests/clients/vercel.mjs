// Runs one tool loop through each of the AI SDK's providers, and prints how each ended.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const { BASE_URL: baseURL, API_KEY: apiKey, MODEL: name, PROMPT: prompt } = process.env;
const models = [
  createOpenAI({ baseURL, apiKey }).responses(name),
  createOpenAI({ baseURL, apiKey }).chat(name),
  createAnthropic({ baseURL, apiKey })(name),
  createOpenAICompatible({ name: "saltgate", baseURL, apiKey, includeUsage: true })(name),
];
for (const model of models) {
  const asked = [];
  const weather = tool({
    inputSchema: z.object({ city: z.string(), within: z.iso.duration().optional() }),
    execute: ({ city }) => asked.push(city),
  });
  const result = streamText({ model, prompt, tools: { weather }, stopWhen: stepCountIs(3) });
  console.log(JSON.stringify([await result.text, asked, (await result.totalUsage).totalTokens]));
}
