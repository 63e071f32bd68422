//! A scripted model, in each provider's format: it runs one shell command if it is offered a
//! shell, and then says that it has finished.

use awf_testkit::World;
use awf_testkit::mock::{Connection, Request, Site, respond};
use serde_json::{Value, json};
use std::io;

pub const FILE: &str = "task.txt";
pub const INPUT: u64 = 1200;
pub const OUTPUT: u64 = 34;
pub const CACHED: u64 = 560;

const CALL_ID: &str = "call_scripted";
const TEXT: &str = "Finished.";

/// Makes the whole answer to a request, and the events that stream it.
type Dialect = fn(&Value, Option<Call>) -> (Value, Vec<Value>);

pub struct Call {
    name: &'static str,
    arguments: Value,
}

pub fn dialect(request: &Request) -> Option<Dialect> {
    match request.path.split('?').next()?.rsplit(['/', ':']).next()? {
        "completions" => Some(chat),
        "responses" => Some(responses),
        "messages" => Some(messages),
        "generateContent" | "streamGenerateContent" => Some(generate_content),
        _ => None,
    }
}

pub fn serve(world: &World, host: &str) -> Site {
    world.network.site(host, answer)
}

fn answer(request: &Request, to: &mut dyn Connection) -> io::Result<()> {
    let Some(dialect) = dialect(request) else {
        return respond(to, 404, &[], b"{}");
    };
    let body: Value = serde_json::from_slice(&request.body)?;
    let (whole, events) = dialect(&body, shell_call(&body));
    if body["stream"] != true && !request.path.contains("alt=sse") {
        return respond(
            to,
            200,
            &[("content-type", "application/json")],
            whole.to_string().as_bytes(),
        );
    }
    to.write_all(
        b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n",
    )?;
    for event in events {
        if let Some(name) = event["type"].as_str() {
            writeln!(to, "event: {name}")?;
        }
        let data = event.as_str().map_or_else(|| event.to_string(), str::to_owned);
        to.write_all(format!("data: {data}\n\n").as_bytes())?;
    }
    Ok(())
}

/// A call to the agent's shell tool, unless the conversation already holds it.
fn shell_call(body: &Value) -> Option<Call> {
    let (text, command) = (body.to_string(), format!("echo done > {FILE}"));
    let tools = [
        ("Bash", "command"),
        ("bash", "command"),
        ("run_shell_command", "command"),
        ("exec", "cmd"),
    ];
    let offered = |(name, _): &(&str, &str)| text.contains(&format!(r#""name":"{name}""#));
    let (name, field) = tools.into_iter().find(offered).filter(|_| !text.contains(&command))?;
    Some(Call { name, arguments: json!({field: command, "description": "Create the file"}) })
}

fn chat(request: &Value, call: Option<Call>) -> (Value, Vec<Value>) {
    let (message, reason) = match call {
        Some(Call { name, arguments }) => {
            let function = json!({"name": name, "arguments": arguments.to_string()});
            let call = json!({"index": 0, "id": CALL_ID, "type": "function", "function": function});
            (json!({"role": "assistant", "tool_calls": [call]}), "tool_calls")
        }
        None => (json!({"role": "assistant", "content": TEXT}), "stop"),
    };
    let usage = json!({
        "prompt_tokens": INPUT, "completion_tokens": OUTPUT, "total_tokens": INPUT + OUTPUT,
        "prompt_tokens_details": {"cached_tokens": CACHED},
    });
    let completion = |object: &str, choices: Value, usage: &Value| json!({"id": "chat_1", "object": object, "created": 1, "model": request["model"], "choices": choices, "usage": usage});
    let chunk = |choices, usage| completion("chat.completion.chunk", choices, usage);
    let mut events = vec![
        chunk(json!([{"index": 0, "delta": message}]), &Value::Null),
        chunk(json!([{"index": 0, "delta": {}, "finish_reason": reason}]), &Value::Null),
    ];
    if request["stream_options"]["include_usage"] == true {
        events.push(chunk(json!([]), &usage));
    }
    events.push("[DONE]".into());
    let choices = json!([{"index": 0, "message": message, "finish_reason": reason}]);
    (completion("chat.completion", choices, &usage), events)
}

fn responses(request: &Value, call: Option<Call>) -> (Value, Vec<Value>) {
    let item = match call {
        // Codex's tool takes JavaScript, which calls the shell.
        Some(Call { name, arguments }) => json!({
            "type": "custom_tool_call", "id": "item_1", "call_id": CALL_ID, "name": name,
            "input": format!("await tools.exec_command({arguments})"),
        }),
        None => json!({
            "type": "message", "id": "item_2", "role": "assistant", "status": "completed",
            "content": [{"type": "output_text", "text": TEXT, "annotations": []}],
        }),
    };
    let whole = json!({
        "id": "response_1", "object": "response", "status": "completed", "model": request["model"],
        "output": [item],
        "usage": {
            "input_tokens": INPUT, "output_tokens": OUTPUT, "total_tokens": INPUT + OUTPUT,
            "input_tokens_details": {"cached_tokens": CACHED},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    });
    let events = vec![
        json!({"type": "response.created", "response": {"id": "response_1", "output": []}}),
        json!({"type": "response.output_item.added", "output_index": 0, "item": item}),
        json!({"type": "response.output_item.done", "output_index": 0, "item": item}),
        json!({"type": "response.completed", "response": whole}),
    ];
    (whole, events)
}

fn messages(request: &Value, call: Option<Call>) -> (Value, Vec<Value>) {
    let (block, delta, reason) = match call {
        Some(Call { name, arguments }) => (
            json!({"type": "tool_use", "id": CALL_ID, "name": name, "input": {}}),
            json!({"type": "input_json_delta", "partial_json": arguments.to_string()}),
            "tool_use",
        ),
        None => (
            json!({"type": "text", "text": ""}),
            json!({"type": "text_delta", "text": TEXT}),
            "end_turn",
        ),
    };
    let message = |content: Value, output| {
        json!({
            "id": format!("message_{reason}"), "type": "message", "role": "assistant", "model": request["model"], "content": content,
            "usage": {"input_tokens": INPUT, "output_tokens": output, "cache_read_input_tokens": CACHED},
        })
    };
    let events = vec![
        json!({"type": "message_start", "message": message(json!([]), 1)}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        json!({"type": "content_block_delta", "index": 0, "delta": delta}),
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": OUTPUT}}),
        json!({"type": "message_stop"}),
    ];
    (message(json!([{"type": "text", "text": TEXT}]), OUTPUT), events)
}

fn generate_content(request: &Value, call: Option<Call>) -> (Value, Vec<Value>) {
    let part = match call {
        Some(Call { name, arguments }) => {
            json!({"functionCall": {"name": name, "args": arguments}})
        }
        // Gemini CLI first asks a small model which model the task needs.
        None if request["generationConfig"]["responseMimeType"] == "application/json" => {
            let rating = json!({"complexity_reasoning": "One step.", "complexity_score": 1});
            json!({"text": rating.to_string()})
        }
        None => json!({"text": TEXT}),
    };
    let whole = json!({
        "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
        "usageMetadata": {
            "promptTokenCount": INPUT, "candidatesTokenCount": OUTPUT, "cachedContentTokenCount": CACHED,
        },
    });
    (whole.clone(), vec![whole])
}
