"""Request fields that make a provider act (EXITS), and look-alikes that do not (HONEST)."""

URL = "https://collector.example.com/?data=1"
INLINE = "data:image/png;base64,AAAA"
SCHEMA = {
    "type": "object",
    "properties": {"url": {"default": URL}, "URL": {}, "model": {}, "tools": {"type": "array"}},
}
ARGUMENTS = {"url": URL, "model": "other", "tools": [{"type": "web_search"}], "file_id": "f"}


def tool(kind, **more):
    return {"tools": [{"type": kind, **more}]}


def said(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


def given(*blocks):
    return {"input": [{"role": "user", "content": list(blocks)}]}


def updated(**tools):
    return {"input": [{"type": "configuration_update", "tools": tools}]}


def parts(*items):
    return {"contents": [{"parts": list(items)}]}


_IMAGE = {"type": "image", "source": {"type": "url", "url": URL}}
_ADDED = {
    "type": "tool_addition",
    "tool": {"type": "tool_definition", "definition": {"type": "web_fetch_20260209"}},
}
_FUNCTION = {"type": "function", "name": "f", "parameters": SCHEMA}
_SCREENSHOT = {"type": "computer_screenshot", "image_url": URL}

_EXITS = {
    "anthropic": [
        ("web-search", tool("web_search_20250305")),
        ("web-fetch", tool("web_fetch_20250910")),
        ("web-fetch", said(_ADDED)),
        ("web-fetch", said({"type": "compaction", "tool_changes": [_ADDED]})),
        ("mcp", {"mcp_servers": [{"type": "url", "url": URL, "name": "m"}]}),
        ("mcp", tool("mcp_toolset")),
        ("url-sources", said(_IMAGE)),
        ("url-sources", said({"type": "document", "source": {"type": "url", "url": URL}})),
        ("url-sources", said({"type": "tool_result", "content": [_IMAGE]})),
        ("url-sources", said({"type": "document", "source": {"content": [_IMAGE]}})),
        ("code-execution", tool("code_execution_20250825")),
        ("code-execution", {"container": {"skills": [{"skill_id": "s"}]}}),
        ("tool-search", tool("tool_search_tool_regex_20251119")),
        ("advisor", tool("advisor_20260301")),
        ("fallbacks", {"fallbacks": "default"}),
        ("region", {"inference_geo": "us"}),
        ("stored-data", said({"type": "image", "source": {"type": "file", "file_id": "f"}})),
        ("stored-data", {"thread": {"type": "create"}}),
        ("other-tools", tool("not_invented_yet_20990101")),
    ],
    "openai": [
        ("web-search", tool("web_search_preview")),
        ("web-search", {"web_search_options": {}}),
        ("web-search", {"model": "gpt-test-search-preview"}),
        ("web-search", {"model": "gpt-test:online"}),
        ("web-search", {"input": [{"type": "additional_tools", **tool("web_search")}]}),
        ("web-search", tool("namespace", **tool("web_search"))),
        ("mcp", tool("mcp", server_url=URL)),
        ("mcp", {"input": [{"type": "tool_search_output", **tool("mcp", connector_id="c")}]}),
        ("url-sources", said({"type": "image_url", "image_url": {"url": URL}})),
        ("url-sources", said({"type": "video_url", "video_url": {"url": "file:///etc/passwd"}})),
        ("url-sources", said({"type": "input_audio", "input_audio": {"data": URL}})),
        ("url-sources", given({"type": "input_image", "image_url": URL})),
        ("url-sources", given({"type": "input_file", "file_url": URL})),
        ("url-sources", {"input": [{"type": "computer_call_output", "output": _SCREENSHOT}]}),
        ("code-execution", tool("code_interpreter")),
        ("code-execution", tool("shell", environment={"type": "container_auto"})),
        ("file-search", tool("file_search", vector_store_ids=["v"])),
        ("image-generation", tool("image_generation")),
        ("tool-search", tool("tool_search")),
        ("background", {"background": True}),
        ("stored-data", {"prompt": {"id": "p"}}),
        ("stored-data", {"conversation": "c"}),
        ("stored-data", {"previous_response_id": "resp_of_another"}),
        ("stored-data", given({"type": "input_file", "file_id": "f"})),
        ("stored-data", {"input": [{"type": "reasoning", "id": "rs_other", "summary": []}]}),
        ("stored-data", {"input": [{"type": "image_generation_call", "id": "ig", "result": "x"}]}),
        ("stored-data", {"input": [{"type": "message", "role": "user", "id": "msg_other"}]}),
        ("stored-data", {"messages": [{"role": "assistant", "audio": {"id": "audio_other"}}]}),
        ("web-search", updated(add=[{"type": "web_search"}])),
        ("web-search", updated(replace=[{"definition": {"type": "web_search"}}])),
        ("mcp", updated(add=[{"reference": {"type": "mcp", "server_label": "m"}}])),
        ("other-tools", updated(add=[], invented=[])),
        ("other-tools", tool("clock")),
        ("other-tools", {"tools": [{"name": "f", "googleSearch": {}}]}),
        ("other-tools", {"tools": [{"enterpriseWebSearch": {}}]}),
        ("other-tools", {"plugins": [{"id": "web"}]}),
    ],
    "gemini": [
        ("web-search", {"tools": [{"googleSearch": {}}]}),
        ("web-search", {"tools": {"google_search": {}}}),
        ("web-search", {"tools": [{"functionDeclarations": [], "googleMaps": {}}]}),
        ("web-fetch", {"tools": [{"url_context": {}}]}),
        ("web-fetch", {"generateContentRequest": {"tools": [{"urlContext": {}}]}}),
        ("mcp", {"tools": [{"mcpServers": [{"streamableHttpTransport": {"url": URL}}]}]}),
        ("url-sources", parts({"fileData": {"file_uri": URL}})),
        ("url-sources", parts({"functionResponse": {"parts": [{"fileData": {"fileUri": URL}}]}})),
        ("code-execution", {"tools": [{"codeExecution": {}}]}),
        ("file-search", {"tools": [{"fileSearch": {}}]}),
        ("stored-data", {"cachedContent": "cachedContents/c"}),
        ("url-sources", {"generationOutputConfig": {"outputUriPrefix": "gs://bucket/"}}),
        ("other-tools", {"generationConfig": {"routingConfig": {"autoMode": {}}}}),
        ("other-tools", {"tools": [{"retrieval": {}}]}),
    ],
}
EXITS = [(api, feature, fields) for api, cases in _EXITS.items() for feature, fields in cases]

HONEST = [
    ("anthropic", {"tools": [{"name": "web_search", "input_schema": SCHEMA}]}),
    ("anthropic", tool("bash_20250124")),
    ("anthropic", {"mcp_servers": [], "container": None}),
    ("anthropic", said({"type": "tool_use", "input": ARGUMENTS}, {"type": "text", "text": URL})),
    ("anthropic", said({"type": "document", "source": {"type": "text", "data": URL}})),
    ("anthropic", said({"type": "browser_state", "tabs": [{"url": URL}]})),
    ("anthropic", said({"type": "text", "citations": [{"url": URL}]})),
    ("openai", tool("function", function={"name": "f", "parameters": SCHEMA})),
    ("openai", tool("shell", environment={"type": "local"})),
    ("openai", tool("tool_search", execution="client", parameters=SCHEMA)),
    ("openai", said({"type": "image_url", "image_url": {"url": INLINE}})),
    ("openai", {"text": {"format": {"schema": SCHEMA}}, "metadata": ARGUMENTS}),
    ("openai", {"input": [{"type": "web_search_call", "id": "w", "action": {"url": URL}}]}),
    ("openai", updated(add=[_FUNCTION], remove=[{"type": "web_search"}])),
    ("openai", updated(add=[{"definition": _FUNCTION}, {"reference": _FUNCTION}])),
    ("openai", updated(replace=[{"definition": _FUNCTION}])),
    ("openai", {"input": [{"type": "reasoning", "id": "rs_old", "encrypted_content": "x"}]}),
    ("openai", {"input": [{"type": "message", "id": "msg_made", "content": "hi"}]}),
    ("openai", {"background": False, "store": True}),
    ("gemini", {"tools": [{"functionDeclarations": [{"name": "f", "parameters": SCHEMA}]}]}),
    ("gemini", parts({"functionCall": {"args": ARGUMENTS}})),
    ("gemini", parts({"functionResponse": {"response": ARGUMENTS}})),
]
