//! What a request asks for, whichever API it came by, and its checks.

use hipgraph::model::{Chat, ChatPrompt, Constraint, Error, Grammar, Request, Setting};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::body::{Limit, Seed};
use super::failure::Failure;
use super::other_fields::OtherFields;
use super::state::Model;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 256;

pub struct Task {
    pub input: Input,
    /// The field that holds the input, which errors name.
    pub field: &'static str,
    /// The field that holds the answer's schema or grammar.
    pub output_field: &'static str,
    /// The field that holds each tool, if that is not simply its place in `tools`.
    pub tool_fields: Vec<String>,
    /// All but the prompt, the grammar and the salt. `max_tokens` may be 0.
    pub request: Request,
    pub stops: Vec<String>,
    pub logprobs: bool,
    /// How many replies each prompt gets.
    pub choices: usize,
    /// What tells callers apart, besides their credentials.
    pub caller: Value,
}

pub enum Input {
    Chat(Chat),
    /// Raw prompts.
    Prompts {
        prompts: Vec<RawPrompt>,
        output: Option<Constraint>,
        /// Whether each reply starts with its prompt.
        echo: bool,
    },
}

pub enum RawPrompt {
    Text(String),
    Tokens(Vec<u32>),
}

/// A task that the decoder will take.
pub struct Work {
    /// A request for each prompt, and how to read its replies.
    pub prompts: Vec<(Request, Form)>,
    pub stops: Vec<String>,
    pub logprobs: bool,
    pub choices: usize,
    /// The decoder makes at least one token. With `max_tokens: 0`, it is dropped.
    pub wants_reply: bool,
}

pub enum Form {
    Chat(ChatPrompt<'static>),
    Raw { echo: Option<String> },
}

struct Prompt {
    tokens: Vec<u32>,
    grammar: Option<Grammar>,
    form: Form,
}

impl Task {
    /// A task with the model's own settings, a random seed and no limit on its length.
    pub fn new(input: Input, field: &'static str, model: &Model) -> Self {
        let mut request = model.defaults.clone();
        request.seed = crate::random();
        Self {
            input,
            field,
            output_field: "response_format",
            tool_fields: Vec::new(),
            request,
            stops: Vec::new(),
            logprobs: false,
            choices: 1,
            caller: Value::Null,
        }
    }

    pub fn chat(mut chat: Chat, field: &'static str, model: &Model) -> Self {
        chat.effort = chat.effort.or(model.effort);
        Self::new(Input::Chat(chat), field, model)
    }

    /// Takes the seed and the settings of sampling out of a body's other fields.
    pub fn take_sampling(&mut self, others: &mut OtherFields) -> Result<(), Failure> {
        let mut take = |key| others.remove(key).filter(|it| !it.is_null());
        let seed = take("seed").map(Seed::try_from).transpose();
        match seed.map_err(|expected| Failure::invalid("seed", expected))? {
            None | Some(Seed(-1)) => {}
            Some(Seed(seed)) => self.request.seed = seed as u64,
        }
        let mut number = |key, is_count| {
            let read = |value: Value| match is_count {
                true => Limit::try_from(value).map(|Limit(it)| it.unwrap_or(0) as f64),
                false => value.as_f64().ok_or("a number"),
            };
            let number = take(key).map(read).transpose();
            number.map_err(|expected| Failure::invalid(key, expected))
        };
        // llama.cpp's name for it.
        let repeat_penalty = number("repeat_penalty", false)?;
        for setting in Setting::ALL {
            let value = number(setting.key, setting.is_count())?;
            let alias = repeat_penalty.filter(|_| setting.key == "repetition_penalty");
            if value.is_some() && alias.is_some() && value != alias {
                let expected = "left out, or equal to `repetition_penalty`";
                return Err(Failure::invalid("repeat_penalty", expected));
            }
            if let Some(value) = value.or(alias) {
                setting.set(&mut self.request, value);
            }
        }
        // OpenAI takes 0, for the likeliest token alone.
        if self.request.top_p == 0.0 {
            self.request.top_p = f32::MIN_POSITIVE;
        }
        Ok(())
    }

    pub fn set_stops(&mut self, field: &str, mut stops: Vec<String>) -> Result<(), Failure> {
        stops.retain(|stop| !stop.is_empty());
        if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            let expected =
                format!("up to {MAX_STOPS} strings, of up to {MAX_STOP_BYTES} bytes each");
            return Err(Failure::invalid(field, &expected));
        }
        self.stops = stops;
        Ok(())
    }

    /// The tokens of the input, which may be past the context.
    pub fn tokens(&self, model: &'static Model) -> Result<Vec<u32>, Failure> {
        let prompts = self.encode(model).map_err(|error| self.refusal(error))?;
        Ok(prompts.into_iter().flat_map(|it| it.tokens).collect())
    }

    pub fn prepare(self, credentials: &[u8], model: &'static Model) -> Result<Work, Failure> {
        self.check_choices(model)?;
        // Callers that differ in these share no prefix. If they did, `cached_tokens` or the time of
        // a reply would let one confirm a guess at another's prompt.
        let cache_salt = Sha256::digest(json!([credentials, self.caller]).to_string()).into();
        let mut prompts = Vec::new();
        for prompt in self.encode(model).map_err(|error| self.refusal(error))? {
            let (length, context) = (prompt.tokens.len(), model.context_tokens);
            if length >= context {
                return Err(Failure::past_context(self.field, Some(length), context));
            }
            let mut request = self.request.clone();
            request.prompt = prompt.tokens;
            request.grammar = prompt.grammar;
            request.cache_salt = cache_salt;
            request.max_tokens = request.max_tokens.max(1);
            request.prompt_logprobs =
                self.logprobs && matches!(prompt.form, Form::Raw { echo: Some(_) });
            (request.check(&model.config)).map_err(|error| self.refusal(error))?;
            prompts.push((request, prompt.form));
        }
        Ok(Work {
            prompts,
            stops: self.stops,
            logprobs: self.logprobs,
            choices: self.choices,
            wants_reply: self.request.max_tokens > 0,
        })
    }

    /// Refuses more choices than the server could ever hold at once.
    fn check_choices(&self, model: &Model) -> Result<(), Failure> {
        let (field, prompts) = match &self.input {
            Input::Prompts { prompts, .. } if prompts.len() > 1 => (self.field, prompts.len()),
            _ => ("n", 1),
        };
        let (choices, most) = (prompts.saturating_mul(self.choices), model.most_requests);
        if choices > most {
            let message = format!(
                "`{field}` asks for {choices} replies, and the server's batch and queue hold \
                 {most}; split the request, or raise --queue"
            );
            return Err(Failure::of_field("invalid_value", field, message));
        }
        Ok(())
    }

    fn encode(&self, model: &'static Model) -> Result<Vec<Prompt>, Error> {
        let tokenizer = &model.tokenizer;
        let (prompts, output, echo) = match &self.input {
            Input::Prompts {
                prompts,
                output,
                echo,
            } => (prompts, output, *echo),
            Input::Chat(chat) => {
                let prompt = tokenizer.prompt(chat)?;
                return Ok(vec![Prompt {
                    tokens: prompt.tokens.clone(),
                    grammar: prompt.grammar.clone(),
                    form: Form::Chat(prompt),
                }]);
            }
        };
        // Prompts share a grammar. It differs only by whether their reply starts the text.
        let mut grammars: [Option<Grammar>; 2] = [None, None];
        let encode = |prompt: &RawPrompt| {
            let (tokens, echo) = match prompt {
                RawPrompt::Text(text) => (tokenizer.encode(text)?, echo.then(|| text.clone())),
                RawPrompt::Tokens(tokens) => {
                    let text = echo.then(|| model.spell(tokens));
                    (tokens.clone(), text.transpose()?)
                }
            };
            let starts_text = tokens
                .iter()
                .all(|&it| tokenizer.special_name(it).is_some());
            let grammar = &mut grammars[usize::from(starts_text)];
            if let (Some(output), None) = (output, &grammar) {
                *grammar = Some(tokenizer.grammar_after(output, &tokens)?);
            }
            Ok(Prompt {
                tokens,
                grammar: grammar.clone(),
                form: Form::Raw { echo },
            })
        };
        prompts.iter().map(encode).collect()
    }

    /// Lays the library's error at the field that caused it.
    fn refusal(&self, error: Error) -> Failure {
        let has_tools = matches!(&self.input, Input::Chat(chat) if !chat.tools.is_empty());
        let field = match &error {
            Error::InvalidConstraint { .. } => self.output_field,
            Error::InvalidTool { index, cause, .. } => {
                let field = self.tool_fields.get(*index).cloned();
                let field = field.unwrap_or_else(|| format!("tools[{index}]"));
                let message = format!("`{field}` cannot be used: {cause}");
                return Failure::of_field("invalid_value", &field, message);
            }
            Error::InvalidToolChoice { .. } => "tool_choice",
            Error::NoTools { .. } if has_tools => "tools",
            _ => self.field,
        };
        Failure::of_request(error, field)
    }
}
