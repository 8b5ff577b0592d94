//! The order of a reply: reasoning, then text, then calls. Its reader and its grammar must agree.

use super::cursor::Cursor;
use super::formats::{Format, harmony};
use super::lark::{ANY, Callee, Lark, Unfit, literal};
use super::layout::{Layout, Start};
use super::part::Part;
use super::reasoning::Reasoning;

/// Takes a whole reply apart. It has no calls without a `format`.
pub(crate) async fn read(mut cursor: Cursor, format: Option<&'static Format>) {
    let cursor = &mut cursor;
    match cursor.layout.reasoning {
        Some(reasoning) if reasoning.is_harmony() => {
            harmony::read(cursor).await;
            return;
        }
        Some(reasoning) => read_reasoning(cursor, reasoning).await,
        None => {}
    }
    if let Some(format) = format {
        read_calls(cursor, format).await;
    }
    cursor.give_until(Part::Text, &[]).await;
}

async fn read_reasoning(cursor: &mut Cursor, reasoning: &Reasoning) {
    let (start, has_output) = (cursor.layout.start, cursor.layout.has_output);
    if start == Start::Answer {
        return;
    }
    if start != Start::MoreReasoning {
        if !has_output {
            cursor.space().await;
        }
        // Some models repeat an opener that the prompt has written.
        if cursor.eat(reasoning.opener).await {
            cursor.eat(reasoning.label.trim_end()).await;
        } else if start == Start::Turn {
            return cursor.rewind();
        }
        cursor.space().await;
        cursor.settle();
    }
    cursor
        .give_until(Part::Reasoning, &[reasoning.closer])
        .await;
    if has_output {
        // More white space would be the answer's own.
        for _ in reasoning.gap.chars() {
            cursor.eat("\n").await;
        }
    } else {
        cursor.space().await;
        if let Some([opener, closer]) = reasoning.answer_tags
            && cursor.eat(opener).await
        {
            cursor.settle();
            cursor.give_until(Part::Text, &[closer]).await;
        }
    }
    cursor.settle();
}

/// Reads calls and the text between them, up to where the rest can only be text.
async fn read_calls(cursor: &mut Cursor, format: &Format) {
    // Otherwise text could be taken for a call in the middle of a JSON answer.
    let has_text_between = !format.may_be_bare && !cursor.layout.has_output;
    loop {
        if has_text_between {
            if cursor
                .give_until(Part::Text, format.openers)
                .await
                .is_none()
            {
                return;
            }
        } else {
            cursor.space().await;
            if !(cursor.eat_any(format.openers).await
                || format.may_be_bare && cursor.sees(&["{"]).await)
            {
                return cursor.rewind();
            }
        }
        if (format.read)(cursor).await.is_some() {
            cursor.settle();
            cursor.space().await;
            match cursor.is_at_end().await {
                true => cursor.settle(),
                false => cursor.rewind(),
            }
            continue;
        }
        // The rest of a broken call goes with it.
        while cursor.is_in_call()
            && !cursor.eat_any(format.closer.as_slice()).await
            && !cursor.sees(format.openers).await
            && cursor.any().await.is_some()
        {}
        cursor.withdraw();
        if !has_text_between {
            return;
        }
    }
}

/// What a grammar holds a reply to, beyond its [`Layout`].
pub(crate) struct Rules {
    /// With no tools to call, it is `None`.
    pub(crate) format: Option<&'static Format>,
    pub(crate) callees: Vec<Callee>,
    pub(crate) is_parallel: bool,
    pub(crate) must_call: bool,
}

/// The grammar of a reply. If the layout has an output, the caller defines the rule `output`.
pub(crate) fn grammar(layout: &Layout, rules: &Rules) -> Result<String, Unfit> {
    let mut lark = Lark::new(layout, &rules.callees, rules.is_parallel);
    let calls = match rules.format {
        Some(format) => {
            let calls = (format.grammar)(&mut lark)?;
            Some((format, lark.rule(&calls)))
        }
        None => None,
    };
    let answer = match layout.has_output {
        _ if rules.must_call => None,
        true => Some("output"),
        false => Some(ANY),
    };
    let start = match layout.reasoning {
        Some(reasoning) if reasoning.is_harmony() => {
            harmony::grammar(&mut lark, calls.as_ref().map(|(_, it)| &**it), answer)
        }
        _ => {
            let reasoning = reasoning_rule(&mut lark, answer);
            format!("{reasoning} ({})", ending_rule(&mut lark, calls, answer))
        }
    };
    lark.define("start", &start);
    Ok(lark.text)
}

/// A marker at the start of the reply or of its answer. Only free text may have space before it.
fn leading(lark: &mut Lark<'_>, marker: &str, answer: Option<&str>) -> String {
    match answer {
        Some(ANY) => lark.through(r"/\s*/", marker),
        Some(_) => lark.through(r#""""#, marker),
        None => lark.marker(marker),
    }
}

fn reasoning_rule(lark: &mut Lark<'_>, answer: Option<&str>) -> String {
    let start = lark.layout.start;
    let Some(reasoning) = lark.layout.reasoning.filter(|_| start != Start::Answer) else {
        return String::new();
    };
    let mut rest = lark.through(ANY, reasoning.closer);
    if !reasoning.gap.is_empty() {
        rest += &format!(r" /\n{{1,{}}}/", reasoning.gap.len());
    }
    if start != Start::Turn {
        return rest;
    }
    let opener = leading(lark, reasoning.opener, answer);
    format!("({opener} {} {rest})?", literal(reasoning.label))
}

fn ending_rule(
    lark: &mut Lark<'_>,
    calls: Option<(&Format, String)>,
    answer: Option<&str>,
) -> String {
    let mut options = Vec::from_iter(answer.map(String::from));
    let Some((format, calls)) = calls else {
        return options.join(" | ");
    };
    let mut openers = Vec::from_iter(format.openers.iter().map(|opener| match answer {
        Some(ANY) if !format.may_be_bare => lark.through(ANY, opener),
        _ => leading(lark, opener, answer),
    }));
    if format.may_be_bare {
        openers.push(literal(""));
        if answer == Some(ANY) {
            // Text that starts like a call would escape the call's grammar.
            options = vec![r"/\s*([^\s{](?s:.*))?/".into()];
        }
    }
    options.push(format!("({}) {calls}", openers.join(" | ")));
    options.join(" | ")
}
