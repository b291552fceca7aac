"""Runs in a sandbox. One official SDK streams, asks again whole, and then names another model."""

import os
import sys

TOKEN = "sandbox-placeholder-token"
TURNS = [{"role": "user", "content": "Hi"}]


def claude(client, model):
    def ask(name):
        return client.messages.create(model=name, max_tokens=50, messages=TURNS).content[0].text

    with client.messages.stream(model=model, max_tokens=50, messages=TURNS) as stream:
        yield from stream.text_stream
    assert client.messages.count_tokens(model=model, messages=TURNS).input_tokens == 70
    yield ask(model)
    ask("anthropic.other")


def bedrock_claude():
    import anthropic

    return claude(anthropic.AnthropicBedrock(), "eu.anthropic.claude-test-v1:0")


def vertex_claude():
    import anthropic

    return claude(anthropic.AnthropicVertex(access_token=TOKEN), "claude-test@20260101")


def azure_claude():
    import anthropic

    return claude(anthropic.AnthropicFoundry(), "claude-test")


def bedrock_converse():
    import botocore.session

    client = botocore.session.Session().create_client("bedrock-runtime")
    call = {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}
    for event in client.converse_stream(modelId="amazon.nova-test-v1:0", **call)["stream"]:
        if "contentBlockDelta" in event:
            yield event["contentBlockDelta"]["delta"]["text"]
    assert client.count_tokens(modelId="amazon.nova-test-v1:0", input={"converse": call})
    reply = client.converse(modelId="amazon.nova-test-v1:0", **call)
    yield reply["output"]["message"]["content"][0]["text"]
    client.converse(modelId="other", **call)


def vertex_gemini():
    from google import genai
    from google.oauth2.credentials import Credentials

    client = genai.Client(credentials=Credentials(TOKEN))
    for chunk in client.models.generate_content_stream(model="gemini-test", contents="Hi"):
        yield chunk.text
    assert client.models.count_tokens(model="gemini-test", contents="Hi").total_tokens == 70
    yield client.models.generate_content(model="gemini-test", contents="Hi").text
    client.models.generate_content(model="other", contents="Hi")


def azure_openai():
    import openai

    client = openai.AzureOpenAI(api_version="2025-04-01-preview")
    for chunk in client.chat.completions.create(model="my-gpt", messages=TURNS, stream=True):
        if text := chunk.choices[0].delta.content:
            yield text
    yield client.responses.create(model="my-gpt", input="Hi").output_text
    client.chat.completions.create(model="other", messages=TURNS)


assert os.environ["AWS_EC2_METADATA_DISABLED"] == os.environ["NO_GCE_CHECK"] == "true"
try:
    for text in globals()[sys.argv[1]]():
        print(text, flush=True)
except Exception as error:
    print("refused:", repr(str(error)))
print(dict(os.environ))
