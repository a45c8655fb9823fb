// node-oidc-provider with one client and one person, who signs in by following a link.
import { generateKeyPairSync } from "node:crypto";
import { createServer } from "node:http";
import Provider from "oidc-provider";

const { port, client, person } = JSON.parse(process.env.SETUP);
const key = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" });
const provider = new Provider(`http://localhost:${port}`, {
  clients: [client],
  jwks: { keys: [key] },
  claims: { email: ["email", "email_verified", "groups"] },
  findAccount: () => ({ accountId: person.sub, claims: () => person }),
  features: { devInteractions: { enabled: false } }, // their pages load a font from the internet
});
const answer = provider.callback();

createServer(async (request, response) => {
  if (!request.url.startsWith("/interaction/")) return answer(request, response);
  if (!request.url.endsWith("/allow")) {
    return response.setHeader("content-type", "text/html").end(`<a href="${request.url}/allow">Allow</a>`);
  }
  const grant = new provider.Grant({ accountId: person.sub, clientId: client.client_id });
  grant.addOIDCScope("openid email");
  const result = { login: { accountId: person.sub }, consent: { grantId: await grant.save() } };
  await provider.interactionFinished(request, response, result);
}).listen(port, "127.0.0.1", () => console.log("listening"));
