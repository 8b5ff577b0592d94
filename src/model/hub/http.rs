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

use super::environment;
use super::failure::Failure;

const MAX_REDIRECTS: usize = 10;

pub(super) struct Client {
    agent: Agent,
    /// The endpoint's scheme, host and port.
    origin: String,
    /// The endpoint's path, with no slash at its end.
    root: String,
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
        const BAD_ENDPOINT: &str = "HF_ENDPOINT is not an http or https URL";
        let endpoint: Uri = environment::endpoint().parse().or(Err(BAD_ENDPOINT))?;
        let origin = origin_of(&endpoint).ok_or(BAD_ENDPOINT)?;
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
            origin,
            root: endpoint.path().trim_end_matches('/').into(),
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
        let mut url: Uri = (format!("{}{}{path}", self.origin, self.root).parse())
            .map_err(|_| Failure::BadAnswer("its name is too long for a URL".into()))?;
        for _ in 0..=MAX_REDIRECTS {
            let origin = origin_of(&url).ok_or_else(bad_redirect)?;
            let answer = self.send_once(&method, &url, origin, range, patience)?;
            match answer.status() {
                200..300 => return Ok(answer),
                300..400 => {
                    let location = answer.header("Location").ok_or_else(bad_redirect)?;
                    url = join(&url, &answer.origin, location).ok_or_else(bad_redirect)?;
                    if !follows(&answer, origin_of(&url).as_ref() != Some(&answer.origin)) {
                        return Ok(answer);
                    }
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
        url: &Uri,
        origin: String,
        range: Option<&str>,
        patience: Duration,
    ) -> Result<Answer, Failure> {
        let mut request = Request::builder().method(method).uri(url);
        if let Some(range) = range {
            request = request.header(header::RANGE, range);
        }
        if let Some(authorization) = &self.authorization
            && origin == self.origin
        {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        let request = request.body(()).expect("each part is valid");
        let request = (self.agent.configure_request(request))
            .proxy(proxy_for(url))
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

/// The scheme, host and port of an http or https URL, always spelt in the same way.
fn origin_of(url: &Uri) -> Option<String> {
    let scheme = url.scheme_str()?;
    let usual_port = match scheme {
        "http" => 80,
        "https" => 443,
        _ => return None,
    };
    let host = url.host().filter(|host| !host.is_empty())?;
    let host_and_port = url.authority()?.as_str().rsplit('@').next()?;
    // `Uri` takes a port that is not a number for none.
    let port = match host_and_port.strip_prefix(host)?.strip_prefix(':') {
        Some(port) => port.parse::<u16>().ok()?,
        None => usual_port,
    };
    let origin = format!("{scheme}://{}", host.to_ascii_lowercase());
    Some(match port == usual_port {
        true => origin,
        false => format!("{origin}:{port}"),
    })
}

/// The header for the `user:password@` of a URL.
fn basic_authorization(url: &Uri) -> Option<String> {
    let (credentials, _) = url.authority()?.as_str().rsplit_once('@')?;
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let credentials = Vec::from_iter(percent_decode_str(&format!("{user}:{password}")));
    Some(format!("Basic {}", BASE64_STANDARD.encode(credentials)))
}

/// The URL that `location` means in an answer from `base`, which has this `origin`.
fn join(base: &Uri, origin: &str, location: &str) -> Option<Uri> {
    let (folder, _) = base.path().rsplit_once('/')?;
    let first_segment = location.split(['/', '?']).next()?;
    let url = match location {
        _ if first_segment.contains(':') => location.into(),
        _ if location.starts_with("//") => format!("{}:{location}", base.scheme()?),
        _ if location.starts_with('/') => format!("{origin}{location}"),
        _ if location.starts_with('?') => format!("{origin}{}{location}", base.path()),
        _ => format!("{origin}{folder}/{location}"),
    };
    url.replace(' ', "%20").parse().ok()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_is_the_scheme_the_host_and_the_port() {
        for (url, origin) in [
            ("https://me:pw@Hub.test:443/a?b", Some("https://hub.test")),
            ("http://hub.test:443", Some("http://hub.test:443")),
            ("https://hub.test@cdn.test/", Some("https://cdn.test")),
            ("http://[::1]:81/", Some("http://[::1]:81")),
            ("https://me:pass/word@hub.test", None),
            ("hub.test", None),
        ] {
            assert_eq!(origin_of(&url.parse().unwrap()).as_deref(), origin);
        }
    }

    #[test]
    fn a_location_may_be_relative() {
        let base = Uri::from_static("https://hub.test/a/b?c");
        for (location, url) in [
            ("http://cdn.test/d?e=/f", "http://cdn.test/d?e=/f"),
            ("//cdn.test/d", "https://cdn.test/d"),
            ("/d?e=http://f", "https://hub.test/d?e=http://f"),
            ("d e", "https://hub.test/a/d%20e"),
            ("?d", "https://hub.test/a/b?d"),
        ] {
            assert_eq!(join(&base, "https://hub.test", location).unwrap(), url);
        }
    }
}
