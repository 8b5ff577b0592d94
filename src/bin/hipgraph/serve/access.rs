//! Who may use the server: the key, and the checks that keep web pages out.
//!
//! A browser lets any page send a POST to a loopback address, and marks it with the page's `Origin`.
//! A page can also point its own name at loopback (DNS rebinding). Its origin is then the server's
//! own, but `Host` gives its name away.

use std::net::{IpAddr, SocketAddr};

use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS,
    AUTHORIZATION, HOST, ORIGIN, VARY,
};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::failure::Failure;
use crate::args::Serve;

pub struct Access {
    /// Digests are compared, so that not even the key's length shows in the time taken.
    key_digest: Option<[u8; 32]>,
    /// In these two, case does not matter, and `*` stands for any.
    origins: Vec<String>,
    hosts: Vec<String>,
}

impl Access {
    /// Refuses to open `addresses` to other machines with no key, unless that was asked for.
    pub fn new(args: &Serve, addresses: &[SocketAddr]) -> crate::Result<Self> {
        // A header cannot begin or end with white space, and a key from a file may.
        let key = args.api_key.as_deref().map(str::trim);
        if key == Some("") {
            return Err("the API key is empty; give one, or unset HIPGRAPH_API_KEY".into());
        }
        let is_local = (addresses.iter()).all(|it| it.ip().to_canonical().is_loopback());
        if !is_local && key.is_none() && !args.no_api_key {
            return Err(format!(
                "anyone who can reach {} could use the model; set HIPGRAPH_API_KEY or --api-key, \
                 or pass --no-api-key to let them",
                args.host
            )
            .into());
        }
        let own = ["localhost".into(), args.host.clone()];
        Ok(Self {
            key_digest: key.map(|key| Sha256::digest(key).into()),
            origins: args.allow_origin.clone(),
            hosts: [&own[..], &args.allow_host].concat(),
        })
    }

    /// Refuses what a web page sends, unless it is allowed. Gives the page's origin, if it has one.
    pub fn check_page(&self, headers: &HeaderMap) -> Result<Option<HeaderValue>, Failure> {
        let forbidden = |code, message| Err(Failure::new(StatusCode::FORBIDDEN, code, message));
        // A page that has rebound its name has no key, so with a key any name will do.
        let mut hosts = headers.get_all(HOST).iter();
        if self.key_digest.is_none() && !hosts.all(|host| self.knows_host(host)) {
            let message = "the server is not known by this name; start it with --allow-host NAME";
            return forbidden("host_not_allowed", message);
        }
        let has = |name, value: &str| headers.get(name).is_some_and(|it| it == value);
        let is_allowed = match headers.get(ORIGIN) {
            Some(origin) => {
                let origin = origin.to_str().unwrap_or_default();
                let is_own = origin.split_once("://").is_some_and(|it| has("host", it.1));
                is_own || is_listed(&self.origins, origin)
            }
            // A page's images and scripts come with no origin. A link that is followed is harmless.
            None => {
                let is_foreign = ["cross-site", "same-site"].map(|it| has("sec-fetch-site", it));
                !is_foreign.contains(&true) || has("sec-fetch-mode", "navigate")
            }
        };
        if !is_allowed {
            let message = "this web page may not use the server; start it with --allow-origin URL";
            return forbidden("origin_not_allowed", message);
        }
        Ok(headers.get(ORIGIN).cloned())
    }

    pub fn check_key(&self, headers: &HeaderMap) -> Result<(), Failure> {
        let given = [bearer_token(headers), api_key(headers)]
            .map(|key| Sha256::digest(key.unwrap_or_default()));
        let is_given = |digest: [u8; 32]| digest.ct_eq(&given[0]) | digest.ct_eq(&given[1]);
        if self.key_digest.is_none_or(|digest| is_given(digest).into()) {
            return Ok(());
        }
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or \
                       `x-api-key: KEY`";
        Err(Failure::new(
            StatusCode::UNAUTHORIZED,
            "invalid_api_key",
            message,
        ))
    }

    /// An address cannot be rebound, as a name can.
    fn knows_host(&self, host: &HeaderValue) -> bool {
        Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
            let name = authority.host().trim_end_matches('.');
            let address = name.trim_matches(['[', ']']).parse::<IpAddr>();
            address.is_ok() || is_listed(&self.hosts, name)
        })
    }
}

fn is_listed(list: &[String], name: &str) -> bool {
    (list.iter()).any(|it| it == "*" || it.eq_ignore_ascii_case(name))
}

fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    let header = headers.get(AUTHORIZATION)?.as_bytes();
    let (scheme, token) = header.split_at_checked("Bearer ".len())?;
    (scheme.eq_ignore_ascii_case(b"Bearer ")).then(|| token.trim_ascii())
}

/// Where Anthropic's clients put the key.
fn api_key(headers: &HeaderMap) -> Option<&[u8]> {
    headers.get("x-api-key").map(HeaderValue::as_bytes)
}

/// What tells one caller from another, even if the server has no key: a proxy may have checked it.
pub fn credentials(headers: &HeaderMap) -> Vec<u8> {
    let whole = || headers.get(AUTHORIZATION).map(HeaderValue::as_bytes);
    let keys = [bearer_token(headers).or_else(whole), api_key(headers)];
    // No header holds a line feed.
    keys.map(Option::unwrap_or_default).join(&b'\n')
}

/// The answer to a browser that asks whether an allowed page may send a request.
pub fn preflight(request: &HeaderMap) -> Response {
    let allowed = [
        (ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"),
        (ACCESS_CONTROL_MAX_AGE, "600"),
    ];
    let wanted = request.get(ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    let wanted = wanted.map(|it| [(ACCESS_CONTROL_ALLOW_HEADERS, it)]);
    (StatusCode::NO_CONTENT, allowed, wanted, ()).into_response()
}

/// Lets the page at `origin` read a response.
pub fn share_with(origin: HeaderValue, response: &mut HeaderMap) {
    response.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    let retry_after = HeaderValue::from_static("Retry-After");
    response.insert(ACCESS_CONTROL_EXPOSE_HEADERS, retry_after);
    response.insert(VARY, HeaderValue::from_static("Origin"));
}
