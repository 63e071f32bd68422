"""Messages, whole and streamed, with the SDK's defaults."""

import anthropic

client = anthropic.Anthropic()
request = {
    "model": "claude-sonnet-5",
    "max_tokens": 100,
    "messages": [{"role": "user", "content": "hello"}],
}
message = client.messages.create(**request)
print(message.content[0].text, message.usage.output_tokens)

with client.messages.stream(**request) as stream:
    message = stream.get_final_message()
print(message.content[0].text, message.usage.output_tokens)
