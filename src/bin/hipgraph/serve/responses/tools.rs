//! Reads the `tools` and `tool_choice` of a Responses request.
//!
//! Templates know no namespaces, so the model sees a function in one as `namespace__function`.

use std::collections::HashMap;
use std::mem;

use hipgraph::model::{self, ToolChoice};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::serve::failure::Failure;
use crate::serve::fields::{required, unsupported_type, with_paths};
use crate::serve::other_fields::{Harmless, NONE, OtherFields};

const IN_FUNCTION: Harmless = Harmless {
    always: &["output_schema"],
    when: &[
        ("allowed_callers", &[r#"["direct"]"#]),
        ("async", &["false"]),
        ("defer_loading", &["false"]),
    ],
};

/// A namespace's name and description are repeated for each of its functions.
const MAX_NAMESPACE_BYTES: usize = 4096;
const MAX_FUNCTIONS: usize = 512;

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct Tool {
    #[serde(rename = "type")]
    kind: Option<String>,
    name: Option<String>,
    description: Option<String>,
    parameters: Option<Value>,
    strict: Option<bool>,
    /// Of a namespace.
    tools: Option<Vec<Tool>>,
    #[serde(flatten)]
    others: OtherFields,
}

/// The namespace and the short name of each function that has them, by its full name.
#[derive(Default)]
pub struct Namespaces(HashMap<String, (String, String)>);

impl Namespaces {
    pub fn split(&self, full_name: String) -> (Option<String>, String) {
        match self.0.get(&full_name).cloned() {
            Some((namespace, name)) => (Some(namespace), name),
            None => (None, full_name),
        }
    }
}

pub fn full_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}__{name}"))
}

#[derive(Default)]
pub struct Tools {
    pub functions: Vec<model::Tool>,
    /// Where each of those is in the request.
    pub fields: Vec<String>,
    pub namespaces: Namespaces,
}

impl Tools {
    pub fn read(given: Vec<Tool>) -> Result<Self, Failure> {
        let mut tools = Self::default();
        for (path, tool) in with_paths("tools", given) {
            let is_offline = tool.others.get("external_web_access") == Some(&json!(false));
            match tool.kind.as_deref() {
                // Codex sends this by default. It searches only the server's own index, and there is none.
                Some("web_search") if is_offline => {}
                Some("namespace") => tools.push_namespace(tool, &path)?,
                _ => _ = tools.push_function(tool, &path)?,
            }
        }
        Ok(tools)
    }

    fn push_namespace(&mut self, given: Tool, path: &str) -> Result<(), Failure> {
        NONE.check(path, &given.others)?;
        let namespace = required(given.name, path, "name")?;
        let purpose = given.description.unwrap_or_default();
        let members = required(given.tools, path, "tools")?;
        if namespace.len() + purpose.len() > MAX_NAMESPACE_BYTES {
            let expected = format!("within {MAX_NAMESPACE_BYTES} bytes, with the name");
            return Err(Failure::invalid(&format!("{path}description"), &expected));
        }
        if self.functions.len() + members.len() > MAX_FUNCTIONS {
            let expected = format!("at most {MAX_FUNCTIONS} functions in all");
            return Err(Failure::invalid("tools", &expected));
        }
        for (path, member) in with_paths(&format!("{path}tools"), members) {
            let function = self.push_function(member, &path)?;
            let own = function.description.take().unwrap_or_default();
            function.description = Some(format!("{purpose}\n{own}").trim().into());
            let full_name = full_name(Some(&namespace), &function.name);
            let name = mem::replace(&mut function.name, full_name.clone());
            (self.namespaces.0).insert(full_name, (namespace.clone(), name));
        }
        Ok(())
    }

    fn push_function(&mut self, given: Tool, path: &str) -> Result<&mut model::Tool, Failure> {
        if given.kind.as_deref() != Some("function") {
            return Err(unsupported_type(path, "a tool", given.kind.as_deref()));
        }
        IN_FUNCTION.check(path, &given.others)?;
        let mut function = model::Tool::new(required(given.name, path, "name")?);
        function.description = given.description;
        function.parameters = given.parameters;
        function.strict = given.strict == Some(true);
        let at = self.functions.len();
        self.functions.push(function);
        self.fields.push(path.trim_end_matches('.').into());
        Ok(&mut self.functions[at])
    }
}

/// A function as a response lists it, which is as the model saw it.
pub fn describe(tool: &model::Tool) -> Value {
    json!({
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
        "strict": tool.strict,
    })
}

pub fn choice(given: &Value) -> Result<ToolChoice, Failure> {
    match (given.as_str(), given["type"].as_str()) {
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("required"), _) => Ok(ToolChoice::Required),
        (_, Some("function")) => {
            let name = required(given["name"].as_str(), "tool_choice.", "name")?;
            let namespace = given["namespace"].as_str();
            Ok(ToolChoice::Named(full_name(namespace, name)))
        }
        (_, kind @ Some(_)) => Err(unsupported_type("tool_choice.", "a tool choice", kind)),
        _ => Err(Failure::invalid(
            "tool_choice",
            "auto, none, required or a function",
        )),
    }
}
