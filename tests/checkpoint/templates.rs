//! Chat templates that push at the limits. `src/model/chat/tests.rs` compares results with Jinja2.

use hipgraph::model::Message;

use crate::fixture::{Scratch, assert_refused, rendered};

const SELF_HOLDING: &str = "{% set a = namespace() %}{% set a.held = [a] %}\
                            {% set b = namespace() %}{% set b.held = [b] %}";

#[test]
fn tojson_of_a_namespace_that_holds_itself_is_an_error() {
    let template = format!("{SELF_HOLDING}{{{{ a | tojson }}}}");

    assert_refused(rendered(&template), &["chat_template.jinja", "JSON"]);
}

#[test]
fn a_namespace_that_holds_itself_can_be_compared_and_printed() {
    for (expression, expected) in [
        ("a == b", "False"),
        ("a in [b]", "False"),
        ("a.held[0].held[0] == a", "True"),
        ("[a, b, a] | unique | list | length", "2"),
        ("a", "<Namespace>"),
        ("a.held ~ ''", "[<Namespace>]"),
        ("'%s' % a", "<Namespace>"),
        ("a | pprint", "<Namespace>"),
    ] {
        let template = format!("{SELF_HOLDING}{{{{ {expression} }}}}");
        assert_eq!(rendered(&template).unwrap(), expected, "{expression}");
    }
}

#[test]
fn a_value_nested_without_end_is_an_error() {
    for wrapped in ["[n.a]", "{'a': n.a}", "{(n.a,): 1}"] {
        let template = "{% set n = namespace(a=1) %}\
                        {% for _ in range(99999) %}{% set n.a = WRAPPED %}{% endfor %}{{ n.a }}";
        assert_refused(
            rendered(&template.replace("WRAPPED", wrapped)),
            &["nested", "100"],
        );
    }
}

#[test]
fn a_long_chain_of_namespaces_is_freed() {
    let template = "{% set n = namespace(a=1) %}\
                    {% for _ in range(50000) %}{% set n.a = namespace(a=n.a) %}{% endfor %}done";

    assert_eq!(rendered(template).unwrap(), "done");
}

#[test]
fn a_list_may_be_sliced_again_and_again() {
    let template = "{% set n = namespace(a=[[1]]) %}\
                    {% for _ in range(20000) %}{% set n.a = [n.a[0][:]] %}{% endfor %}{{ n.a }}";

    assert_eq!(rendered(template).unwrap(), "[[1]]");
}

#[test]
fn the_longest_expression_works_and_a_longer_one_is_an_error() {
    let trimmed = |times| rendered(&format!("{{{{ ' a' {} }}}}", "| trim".repeat(times)));

    assert_eq!(trimmed(9990).unwrap(), "a");
    assert_refused(trimmed(200_000), &["20000"]);
}

#[test]
fn a_template_that_asks_for_endless_text_is_an_error() {
    for expression in [
        "'a'.ljust(10 ** 12)",
        "'a' | center(10 ** 12)",
        "'%999999999999s' % 'a'",
        "'\t'.expandtabs(10 ** 12)",
        "[1] | tojson(indent=10 ** 12)",
        "'{:999999999999}'.format('a')",
        "'a' | indent(10 ** 12)",
        "'a' * 5000000",
    ] {
        let refusal = rendered(&format!("{{{{ {expression} }}}}"));
        assert!(refusal.is_err(), "{expression}");
    }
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
