"""What an application would do in each scenario, with `open_mcp` or with the SDK's own client."""

import ssl
import time
from functools import partial

import httpx2
import jwt
from mcp import Client
from mcp.client import oauth

from agentloop.mcp import open_mcp
from tests.mcp.support import call

CALLBACK = "http://127.0.0.1/{issuer_hash}/callback"  # read in a redirect, and never fetched
CLIENT_ID_URL = "https://conformance-test.local/client-metadata.json"  # only ever an identifier
# Every server here is plain HTTP, and loading certificates would take most of the time.
new_http_client = partial(httpx2.AsyncClient, verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))


async def consent(auth, challenge):
    request = await auth.start_authorization(challenge)
    async with new_http_client() as browser:
        await auth.finish_authorization((await browser.get(request.url)).headers["location"])


async def issuer_of(url):
    """The suite leaves out the issuer that a real deployment is given with its client id."""
    app = oauth.OAuthApp(
        "lookup", store=oauth.InMemoryOAuthStore(), http_client_factory=new_http_client
    )
    return (await app.auth(url, user_id="ada").discover()).authorization_server.issuer


async def settings_for(scenario, url, given):
    if "client_id" not in given:
        # Servers of that date publish no metadata, so none can say that it supports PKCE.
        return oauth.ServerSettings(assume_pkce_support="2025-03-26" in scenario)
    issuer = given.get("issuer") or await issuer_of(url)

    async def signed_assertion(audience):
        claims = {"iss": given["client_id"], "sub": given["client_id"], "aud": audience}
        claims |= {"exp": int(time.time()) + 300, "iat": int(time.time()), "jti": "once"}
        return jwt.encode(claims, given["private_key_pem"], given["signing_algorithm"])

    async def workload_identity(_):
        return given["valid_jwt"]

    async def enterprise_identity(_):
        exchange = {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "requested_token_type": "urn:ietf:params:oauth:token-type:id-jag",
            "subject_token_type": "urn:ietf:params:oauth:token-type:id_token",
            "subject_token": given["idp_id_token"],
            "client_id": given["idp_client_id"],
            "audience": issuer,
            "resource": url,
        }
        async with new_http_client() as idp:
            reply = await idp.post(given["idp_token_endpoint"], data=exchange)
        return reply.json()["access_token"]

    grant = None
    if "client-credentials" in scenario:
        grant = oauth.client_credentials
    elif "valid_jwt" in given:
        grant = oauth.jwt_bearer(workload_identity)
    elif "idp_id_token" in given:
        grant = oauth.jwt_bearer(enterprise_identity)
    client = oauth.RegisteredClient(
        issuer=issuer,
        client_id=given["client_id"],
        client_secret=given.get("client_secret"),
        assertion_provider=signed_assertion if "private_key_pem" in given else None,
    )
    return oauth.ServerSettings(
        client=client, issuer=issuer, grant=grant, scopes=[] if grant else None
    )


async def auth_for(scenario, url, given):
    if not scenario.startswith("auth/"):
        return None
    app = oauth.OAuthApp(
        "agentloop",
        store=oauth.InMemoryOAuthStore(),
        redirect_uri=CALLBACK,
        authorization_handler=consent,
        client_metadata_url=CLIENT_ID_URL,
        server_settings={url: await settings_for(scenario, url, given)},
        http_client_factory=new_http_client,
    )
    return app.auth(url, user_id="ada")


def calls_for(schemas, given):
    if "toolCalls" in given:
        return [(each["name"], each["arguments"]) for each in given["toolCalls"]]
    if "json_schema_echo" in schemas:
        return [("json_schema_echo", {"schema": schemas["json_schema_2020_12_tool"]})]
    return [(name, {"a": 1, "b": 2} if name == "add_numbers" else {}) for name in schemas]


async def with_agentloop(scenario, url, given):
    async def elicit(question):
        return {"confirmed": True} if "confirmed" in question.schema["properties"] else {}

    auth = await auth_for(scenario, url, given)
    async with open_mcp(url=url, auth=auth, elicit=elicit) as server:
        for name, arguments in calls_for({each.name: each.schema for each in server}, given):
            await call(server, name, **arguments)
        if scenario == "http-standard-headers":
            await server.read_resource((await server.list_resources())[0].uri)
            await server.get_prompt((await server.list_prompts())[0].name)


async def with_the_sdk(scenario, url, given):
    async with Client(url, auth=await auth_for(scenario, url, given)) as client:
        listed = (await client.list_tools()).tools
        for name, arguments in calls_for({each.name: each.input_schema for each in listed}, given):
            await client.call_tool(name, arguments)
