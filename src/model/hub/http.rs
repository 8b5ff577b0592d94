//! Requests to the hub, and to wherever it redirects them.
//!
//! Redirects are followed here and not by `ureq`, because their headers describe a file, and so
//! that credentials go to the endpoint's own origin and nowhere else.

use std::io::Read;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use ureq::http::{HeaderValue, Method, Request, Response, Uri, header};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};
use url::{Position, Url};

use super::environment;
use super::failure::Failure;

const MAX_REDIRECTS: usize = 10;

pub(super) struct Client {
    agent: Agent,
    endpoint: Url,
    authorization: Option<HeaderValue>,
}

/// A response, whose body is still to be read.
pub(super) struct Answer {
    response: Response<Body>,
    origin: String,
    patience: Duration,
}

impl Client {
    /// Makes no connection yet. The error says which variable is wrong.
    pub(super) fn new() -> Result<Self, &'static str> {
        let endpoint = Url::parse(&environment::endpoint()).ok().filter(is_http);
        let endpoint = endpoint.ok_or("HF_ENDPOINT is not an http or https URL")?;
        let bearer = environment::token().map(|token| format!("Bearer {token}"));
        let authorization = (bearer.or_else(|| basic_authorization(&endpoint)))
            .map(HeaderValue::try_from)
            .transpose()
            .or(Err("HF_TOKEN or the saved token has a control character"))?;
        let system_certificates = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(system_certificates.build())
            .user_agent(concat!("hipgraph/", env!("CARGO_PKG_VERSION")))
            // Sizes and ranges are those of the file itself.
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0);
        Ok(Self {
            agent: config.build().new_agent(),
            endpoint,
            authorization,
        })
    }

    /// Asks for `path` under the endpoint. `patience` limits each wait, and not the whole transfer.
    ///
    /// `follows` is shown each redirect, and whether it leaves its origin. If it returns false,
    /// that redirect is the answer.
    pub(super) fn send(
        &self,
        method: Method,
        path: &str,
        range: Option<&str>,
        patience: Duration,
        mut follows: impl FnMut(&Answer, bool) -> bool,
    ) -> Result<Answer, Failure> {
        let bad_redirect = || Failure::BadAnswer("a redirect leads to no http or https URL".into());
        let root = self.endpoint.path().trim_end_matches('/');
        let mut url = (self.endpoint.join(&format!("{root}{path}"))).map_err(|_| bad_redirect())?;
        for _ in 0..=MAX_REDIRECTS {
            let answer = self.send_once(&method, &url, range, patience)?;
            match answer.status() {
                200..300 => return Ok(answer),
                300..400 => {
                    let location = answer.header("Location").ok_or_else(bad_redirect)?;
                    let next = url.join(location).ok().filter(is_http);
                    let next = next.ok_or_else(bad_redirect)?;
                    if !follows(&answer, next.origin() != url.origin()) {
                        return Ok(answer);
                    }
                    url = next;
                }
                status => {
                    return Err(Failure::Status {
                        status,
                        code: answer.header("X-Error-Code").map(Into::into),
                        origin: answer.origin,
                    });
                }
            }
        }
        Err(Failure::BadAnswer("it has too many redirects".into()))
    }

    fn send_once(
        &self,
        method: &Method,
        url: &Url,
        range: Option<&str>,
        patience: Duration,
    ) -> Result<Answer, Failure> {
        let origin = url.origin().ascii_serialization();
        let uri: Uri = (format!("{origin}{}", &url[Position::BeforePath..]).parse())
            .map_err(|_| Failure::BadAnswer("its URL is too long or malformed".into()))?;
        let mut request = Request::builder().method(method).uri(&uri);
        if let Some(range) = range {
            request = request.header(header::RANGE, range);
        }
        if let Some(authorization) = &self.authorization
            && url.origin() == self.endpoint.origin()
        {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        let request = request.body(()).expect("each part is valid");
        let request = (self.agent.configure_request(request))
            .proxy(proxy_for(&uri))
            .timeout_resolve(Some(patience))
            .timeout_connect(Some(patience))
            .timeout_recv_response(Some(patience))
            .timeout_per_read(Some(patience));
        match self.agent.run(request.build()) {
            Ok(response) => Ok(Answer {
                response,
                origin,
                patience,
            }),
            Err(cause) => Err(failure(cause, &origin, patience)),
        }
    }
}

impl Answer {
    pub(super) fn status(&self) -> u16 {
        self.response.status().as_u16()
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    /// Passes pieces of the body to `take`, until the body ends or `take` returns false.
    pub(super) fn read(
        self,
        mut take: impl FnMut(&[u8]) -> Result<bool, Failure>,
    ) -> Result<(), Failure> {
        let mut body = self.response.into_body().into_reader();
        let mut buffer = vec![0; 128 << 10];
        loop {
            let len = (body.read(&mut buffer))
                .map_err(|cause| failure(cause.into(), &self.origin, self.patience))?;
            if len == 0 || !take(&buffer[..len])? {
                return Ok(());
            }
        }
    }
}

fn failure(cause: ureq::Error, origin: &str, patience: Duration) -> Failure {
    let seconds = patience.as_secs();
    match cause {
        ureq::Error::Timeout(_) => {
            Failure::Silence(format!("{origin} sent nothing for {seconds} s"))
        }
        ureq::Error::Io(cause) => Failure::Connection(format!("{cause} at {origin}")),
        cause => Failure::Connection(format!("{cause} at {origin}")),
    }
}

fn is_http(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

/// The header for the `user:password@` of a URL.
fn basic_authorization(url: &Url) -> Option<String> {
    let credentials = format!("{}:{}", url.username(), url.password().unwrap_or(""));
    let credentials = Vec::from_iter(percent_decode_str(&credentials));
    (credentials != b":").then(|| format!("Basic {}", BASE64_STANDARD.encode(credentials)))
}

/// Left to itself, `ureq` takes the first proxy that is set, whichever scheme it is meant for.
fn proxy_for(url: &Uri) -> Option<Proxy> {
    if Proxy::try_from_env()?.is_no_proxy(url) {
        return None;
    }
    let variables = match url.scheme_str()? {
        "https" => ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"],
        _ => ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"],
    };
    Proxy::new(&environment::first_set(&variables)?).ok()
}
