//! A picture of a recording in Graphviz's DOT language. Unlike the driver's, it shows patches.

use std::collections::HashMap;
use std::sync::Arc;

use super::fields::argument_at;
use super::placed::Home;
use super::{Action, Placed, Value};

fn quoted(text: &str) -> String {
    let escaped = text.replace('\\', "\\\\").replace('"', "\\\"");
    format!("\"{}\"", escaped.replace('\n', "\\n"))
}

impl Placed {
    /// Operations are boxes in a chain, and buffers are ellipses tied to those that name them.
    pub fn to_dot(&self) -> String {
        let mut text = String::from("digraph step {\n");
        let mut line = |line: String| text.extend(["  ", &line, ";\n"]);
        let mut buffers = HashMap::new();
        for (index, op) in self.ops.iter().enumerate() {
            let (note, style) = match &op.action {
                Action::Launch(_, dims) => (dims.to_string(), "solid"),
                Action::Foreign(..) => ("foreign call".into(), "rounded"),
                Action::ForeignBreak(..) | Action::Break(_) => ("runs eagerly".into(), "dashed"),
            };
            let label = quoted(&format!("{index}: {}\n{note}", op.name()));
            line(format!(
                "op{index} [shape=box, style={style}, label={label}]"
            ));
            if let Some(before) = index.checked_sub(1) {
                line(format!("op{before} -> op{index} [weight=100]"));
            }
            for (position, arg) in op.args.iter().enumerate() {
                let Some((key, label)) = self.buffer_of(arg) else {
                    continue;
                };
                let position = argument_at(&op.args, position);
                let next = buffers.len();
                let buffer = *buffers.entry(key).or_insert(next);
                if buffer == next {
                    line(format!("buffer{buffer} [label={}]", quoted(&label)));
                }
                line(format!(
                    "buffer{buffer} -> op{index} [style=dotted, dir=none, label={position}]"
                ));
            }
        }
        text + "}\n"
    }

    /// An identity and a label for the buffer that an argument points into.
    fn buffer_of(&self, arg: &Value) -> Option<((bool, usize), String)> {
        let (key, label, unnamed, bytes) = match arg {
            Value::Plain(_) | Value::Field(..) => return None,
            Value::Memory(block, _) => {
                let key = (false, Arc::as_ptr(block) as usize);
                (key, block.label.get(), "buffer", block.bytes)
            }
            Value::Local(index, _) => {
                let local = &self.locals[*index];
                let unnamed = match local.home {
                    Home::Temporary(_) => "temporary",
                    Home::Upload(..) => "host bytes",
                    Home::Output(_) | Home::Addressed(_) => "output",
                };
                ((true, *index), local.label.as_ref(), unnamed, local.bytes)
            }
        };
        let name = label.map_or(unnamed, |label| label);
        Some((key, format!("{name}\n{bytes} bytes")))
    }
}
