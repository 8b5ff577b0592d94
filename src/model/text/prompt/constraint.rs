//! The grammar that a chat's tool choice, strict tools and output ask for.

use super::request::Chat;
use crate::model::error::{Error, Result};
use crate::model::text::grammar::{Constraint, Grammar, check_schema};
use crate::model::text::syntax::{self, Callee, Format, Layout, Rules, Start};
use crate::model::text::tokenizer::Tokenizer;
use crate::model::text::tool::ToolChoice;

/// It is `None` if the reply is free. `before` are the tokens whose text the reply continues.
pub(super) fn grammar(
    tokenizer: &Tokenizer,
    chat: &Chat,
    layout: &Layout,
    format: Option<&'static Format>,
    before: &[u32],
) -> Result<Option<Grammar>> {
    let compile = |constraint: &Constraint| tokenizer.grammar_after(constraint, before);
    let must_call = chat.must_call();
    let limits_calls = format.is_some_and(|format| {
        let has_strict = chat.tools.iter().any(|it| it.strict);
        must_call || has_strict || format.has_parallel_calls && !chat.parallel_tool_calls
    });
    let may_reason = layout.reasoning.is_some() && layout.start != Start::Answer;
    let output = chat.output.as_ref().filter(|_| layout.has_output);
    match output {
        None if !limits_calls => return Ok(None),
        Some(output) if format.is_none() && !may_reason => return compile(output).map(Some),
        _ => {}
    }

    let named = match &chat.tool_choice {
        ToolChoice::Named(name) => Some(name),
        _ => None,
    };
    let tools = layout.tools.iter().enumerate();
    let tools = tools.filter(|(_, tool)| named.is_none_or(|it| *it == tool.name));
    let rules = Rules {
        format,
        callees: tools
            .map(|(index, it)| Callee::new(index, it, must_call || it.strict))
            .collect(),
        is_parallel: chat.parallel_tool_calls && named.is_none(),
        must_call,
    };
    let mut lark = syntax::grammar(layout, &rules).map_err(|unfit| Error::InvalidTool {
        index: unfit.index,
        cause: unfit.cause.into(),
    })?;
    if let Some(output) = output {
        lark += &output.as_lark_rule("output")?;
    }
    compile(&Constraint::Lark(lark)).map(Some).or_else(|error| {
        // Only now is each part compiled alone, to say which is at fault.
        output.map(compile).transpose()?;
        for callee in &rules.callees {
            if let Err(Error::InvalidConstraint { cause }) = check_schema(&callee.parameters) {
                let index = callee.index;
                return Err(Error::InvalidTool { index, cause });
            }
        }
        Err(error)
    })
}
