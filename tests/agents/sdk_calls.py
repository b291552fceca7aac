"""Runs inside a sandbox: an official SDK with its default settings. Prints what each call gave.

The first word of the stream is printed at once, since the backend waits until it has been seen.
"""

import sys

ASK = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"url": {"type": "string"}}}


def say(*words):
    print(*words, flush=True)


def refused(call):
    try:
        call()
    except Exception as error:
        say("refused:", error)


def with_anthropic():
    import anthropic

    client, usual = anthropic.Anthropic(), {"model": "claude-test", "max_tokens": 100}
    with client.messages.stream(messages=ASK, **usual) as stream:
        for word in stream.text_stream:
            say(word)
    say(client.messages.create(messages=ASK, **usual).content[0].text)
    usual["tools"] = [{"name": "get_weather", "input_schema": SCHEMA}]
    (use,) = client.messages.create(messages=ASK, **usual).content
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "sunny"}
    turns = [*ASK, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    say(use.name, client.messages.create(messages=turns, **usual).content[0].text)
    refused(lambda: client.messages.create(messages=ASK, **usual))


def with_chat():
    import openai

    create, usual = openai.OpenAI().chat.completions.create, {"model": "gpt-test"}
    for chunk in create(messages=ASK, stream=True, **usual):
        if chunk.choices and chunk.choices[0].delta.content:
            say(chunk.choices[0].delta.content)
    say(create(messages=ASK, **usual).choices[0].message.content)
    function = {"name": "get_weather", "parameters": SCHEMA}
    usual["tools"] = [{"type": "function", "function": function}]
    message = create(messages=ASK, **usual).choices[0].message
    (use,) = message.tool_calls
    turns = [*ASK, message, {"role": "tool", "tool_call_id": use.id, "content": "sunny"}]
    say(use.function.name, create(messages=turns, **usual).choices[0].message.content)
    refused(lambda: create(messages=ASK, **usual))


def with_responses():
    import openai

    create, usual = openai.OpenAI().responses.create, {"model": "gpt-test"}
    for event in create(input="Hi", stream=True, **usual):
        if event.type == "response.output_text.delta":
            say(event.delta)
    say(create(input="Hi", **usual).output_text)
    usual["tools"] = [{"type": "function", "name": "get_weather", "parameters": SCHEMA}]
    first = create(input="Hi", **usual)
    (use,) = first.output
    result = {"type": "function_call_output", "call_id": use.call_id, "output": "sunny"}
    say(use.name, create(input=[result], previous_response_id=first.id, **usual).output_text)
    refused(lambda: create(input="Hi", **usual))


def with_gemini():
    from google import genai

    def get_weather(url: str) -> str:
        """The weather that a page reports."""
        used.append("get_weather")
        return "sunny"

    client, usual, used = genai.Client(), {"model": "gemini-test", "contents": "Hi"}, []
    for chunk in client.models.generate_content_stream(**usual):
        say(chunk.text)
    say(client.models.generate_content(**usual).text)
    answer = client.models.generate_content(config={"tools": [get_weather]}, **usual)
    say(*used, answer.text)
    refused(lambda: client.models.generate_content(**usual))


globals()[f"with_{sys.argv[1]}"]()
