//! A picture of a recording in Graphviz's DOT language. Unlike the driver's, it shows patches.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::fields::argument_at;
use super::placed::Home;
use super::{Action, Placed, Value};

/// A range of addresses, and what to call it.
pub(crate) type Region = (Range<usize>, &'static str);

#[derive(PartialEq, Eq, Hash)]
enum Identity {
    Block(usize),
    Local(usize),
    Region(usize),
}

fn quoted(text: &str) -> String {
    let escaped = text.replace('\\', "\\\\").replace('"', "\\\"");
    format!("\"{}\"", escaped.replace('\n', "\\n"))
}

impl Placed {
    /// Operations are boxes in a chain, and buffers are ellipses tied to those that name them.
    /// `region_at` has the addresses and name of what a word of a framework's step seems to point to.
    pub fn to_dot(&self, region_at: impl Fn(usize) -> Option<Region>) -> String {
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
            let named = op.args.iter().enumerate().flat_map(|(position, arg)| {
                let regions = arg.words().filter_map(&region_at).map(|(addresses, name)| {
                    let label = format!("{name}\n{} bytes", addresses.len());
                    (Identity::Region(addresses.start), label)
                });
                let mut buffers = Vec::from_iter(regions);
                buffers.extend(self.buffer_of(arg).filter(|_| buffers.is_empty()));
                buffers.into_iter().map(move |buffer| (position, buffer))
            });
            for (position, (key, label)) in named {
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
    fn buffer_of(&self, arg: &Value) -> Option<(Identity, String)> {
        let (key, label, unnamed, bytes) = match arg {
            Value::Plain(_) | Value::Field(..) => return None,
            Value::Memory(block, _) => {
                let key = Identity::Block(Arc::as_ptr(block) as usize);
                (key, block.label.get(), "buffer", block.bytes)
            }
            Value::Local(index, _) => {
                let local = &self.locals[*index];
                let unnamed = match local.home {
                    Home::Temporary(_) => "temporary",
                    Home::Upload(..) => "host bytes",
                    Home::Output(_) | Home::Addressed(_) => "output",
                };
                (
                    Identity::Local(*index),
                    local.label.as_ref(),
                    unnamed,
                    local.bytes,
                )
            }
        };
        let name = label.map_or(unnamed, |label| label);
        Some((key, format!("{name}\n{bytes} bytes")))
    }
}
