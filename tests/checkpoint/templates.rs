//! Chat templates that push at the limits. Unit tests in `text/chat` compare results with Jinja2.

use hipgraph::model::Message;

use crate::fixture::{Scratch, assert_refused, rendered};

const STOPPED: &str = "was stopped";
const OUT_OF_FUEL: &str = "out of fuel";

/// The `template` is refused with `cause`, and the same tokenizer then renders another chat.
#[track_caller]
fn assert_ends(template: &str, cause: &str) {
    let template = format!(
        "{{% if messages[0].content == 'go' %}}{template}{{% endif %}}{{{{ messages[0].content }}}}"
    );
    let scratch = Scratch::of("llama").write("chat_template.jinja", &template);
    let tokenizer = scratch.tokenizer().unwrap();

    let refusal = tokenizer.encode_chat(&[Message::user("go")]);
    let tokens = tokenizer.encode_chat(&[Message::user("honest")]);

    assert_refused(refusal, &["chat_template.jinja", cause]);
    assert_eq!(tokenizer.decode(&tokens.unwrap()).unwrap(), "honest");
}

/// Prints `expression`, in which `s` and `t` are equal lists of 2^60 items.
fn of_doubled_lists(expression: &str) -> String {
    let doublings = "{% set s = [s, s] %}{% set t = [t, t] %}".repeat(60);
    format!("{{% set s = [1] %}}{{% set t = [1] %}}{doublings}{{{{ {expression} }}}}")
}

#[test]
fn comparing_doubled_lists_ends() {
    for expression in ["s == t", "s in [t]"] {
        assert_ends(&of_doubled_lists(expression), STOPPED);
    }
}

#[test]
fn sorting_doubled_lists_ends() {
    for expression in ["[s, t] | sort | length", "[s, t] | unique | list | length"] {
        assert_ends(&of_doubled_lists(expression), STOPPED);
    }
}

#[test]
fn a_doubled_list_as_a_key_ends() {
    assert_ends(&of_doubled_lists("{s: 1, t: 2} | length"), STOPPED);
}

#[test]
fn printing_a_doubled_list_ends() {
    for expression in ["s", "s | tojson", "'{}'.format(s)"] {
        // Whether the fuel or the time runs out first depends on the machine.
        assert_ends(&of_doubled_lists(expression), "");
    }
}

#[test]
fn endless_text_ends() {
    let doubled = "{% set s = s ~ s %}".repeat(60);
    assert_ends(&format!("{{% set s = 'a' %}}{doubled}"), OUT_OF_FUEL);
    assert_ends("{{ 'a' * 70000000 }}", "over 64 MiB");
    assert_ends("{{ [1] | tojson(indent=10 ** 12) }}", STOPPED);
    assert_ends("{{ 'a\nb' | indent(10 ** 12) }}", STOPPED);
}

#[test]
fn endless_recursion_ends() {
    assert_ends(
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "recursion",
    );
}

#[test]
fn a_namespace_that_holds_itself_ends() {
    let cycles = "{% set a = namespace() %}{% set a.held = [a] %}\
                  {% set b = namespace() %}{% set b.held = [b] %}";
    for expression in ["a == b", "a | tojson"] {
        assert_ends(&format!("{cycles}{{{{ {expression} }}}}"), STOPPED);
    }
}

#[test]
fn a_value_nested_past_the_stack_ends() {
    let template = "{% set n = namespace(a=1) %}{% for _ in range(99999) %}\
                    {% set n.a = [[[[[[[[[[n.a]]]]]]]]]] %}{% endfor %}{{ n.a | tojson }}";

    assert_ends(template, STOPPED);
}

#[test]
fn a_panic_of_the_engine_ends() {
    // minijinja 3.1.0 divides by zero.
    assert_ends("{% for m in messages %}{{ loop.cycle() }}{% endfor %}", "");
}

#[test]
fn a_long_expression_works_and_one_past_the_stack_is_an_error() {
    let trimmed = |times| rendered(&format!("{{{{ ' a' {} }}}}", "| trim".repeat(times)));

    assert_eq!(trimmed(12_000).unwrap(), "a");
    assert_refused(trimmed(2_000_000), &[STOPPED]);
}

#[test]
fn an_error_names_its_line_of_the_template() {
    for mistake in ["{{ 'a' % 1 }}", "{% set messages.a = 1 %}", "{% if %}"] {
        let template = format!("a\nb\n{mistake}\nc");
        assert_refused(rendered(&template), &["template:3"]);
    }
}

#[test]
fn a_conversation_of_hundreds_of_turns_fits_the_limits() {
    let template = "{% set n = namespace(kept=[]) %}{% for m in messages %}\
                    {% set n.kept = n.kept + [m] %}{% endfor %}{{ n.kept | length }}";
    let scratch = Scratch::of("llama").write("chat_template.jinja", template);
    let tokenizer = scratch.tokenizer().unwrap();

    let tokens = tokenizer.encode_chat(&vec![Message::user("a"); 500]);

    assert_eq!(tokenizer.decode(&tokens.unwrap()).unwrap(), "500");
}
