"""Chat completions and responses, whole and streamed, with the SDK's defaults."""

import openai

client = openai.OpenAI()
chat = {"model": "gpt-4.1", "messages": [{"role": "user", "content": "hello"}]}
print(client.chat.completions.create(**chat).choices[0].message.content)

# This asks for no usage, and would fail on the chunk that carries it, which has no choices.
chunks = client.chat.completions.create(**chat, stream=True)
print("".join(chunk.choices[0].delta.content or "" for chunk in chunks))

response = client.responses.create(model="gpt-5", input="hello")
print(response.output_text, response.usage.input_tokens)

with client.responses.stream(model="gpt-5", input="hello") as stream:
    response = stream.get_final_response()
print(response.output_text, response.usage.input_tokens)
