//! What a client is told when it does not get what it asked for.

use std::io;

use awf_policy::{Denial, Target};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error(transparent)]
    Denied(#[from] Denial),
    /// No connection could be made.
    #[error(transparent)]
    Unreachable(#[from] io::Error),
    /// The server was reached, but gave no usable answer.
    #[error(transparent)]
    BadAnswer(io::Error),
    /// The client's own request could not be read.
    #[error(transparent)]
    Malformed(io::Error),
    #[error("the limit of {0} open connections is reached")]
    Busy(usize),
}

impl Refusal {
    pub fn status(&self) -> http::StatusCode {
        use http::StatusCode as Code;
        match self {
            Refusal::Denied(_) => Code::FORBIDDEN,
            Refusal::Unreachable(_) | Refusal::Busy(_) => Code::SERVICE_UNAVAILABLE,
            Refusal::BadAnswer(_) => Code::BAD_GATEWAY,
            Refusal::Malformed(error) if error.kind() == io::ErrorKind::FileTooLarge => {
                Code::REQUEST_HEADER_FIELDS_TOO_LARGE
            }
            Refusal::Malformed(_) => Code::BAD_REQUEST,
        }
    }

    /// The answer, with a plain-text body.
    pub fn response(&self, target: Option<&Target>) -> http::Response<String> {
        let what = target.map_or("the request".into(), Target::to_string);
        let mut response = http::Response::builder()
            .status(self.status())
            .header("content-type", "text/plain; charset=utf-8")
            .header("x-content-type-options", "nosniff");
        let body = match self {
            Refusal::Denied(denial) => {
                response = response.header("x-awf-rule", denial.rule_id());
                let remedy = target.and_then(|target| denial.remedy(target));
                let advice = remedy.map(|(flag, value)| {
                    format!("Whoever started this run can allow it with: {flag} {value}\n")
                });
                let (rule, advice) = (denial.rule_id(), advice.unwrap_or_default());
                format!("AWF denied {what}: {denial} (rule {rule}).\n{advice}")
            }
            Refusal::Unreachable(_) => format!("AWF allows {what} but cannot reach it: {self}.\n"),
            Refusal::BadAnswer(_) => format!("AWF got no usable answer from {what}: {self}.\n"),
            Refusal::Malformed(_) | Refusal::Busy(_) => format!("AWF refused {what}: {self}.\n"),
        };
        response.body(body).expect("the header fields are constants")
    }

    /// The same as the last bytes of an HTTP/1 connection.
    pub fn to_wire(&self, target: Option<&Target>) -> Vec<u8> {
        let response = self.response(target);
        let mut wire = format!("HTTP/1.1 {}", response.status());
        // Of a refused CONNECT, most clients show only the status line.
        if let Refusal::Denied(denial) = self {
            wire += &format!(" by AWF rule {}", denial.rule_id());
        }
        for (name, value) in response.headers() {
            wire += &format!("\r\n{name}: {}", value.to_str().unwrap_or_default());
        }
        let body = response.body();
        format!("{wire}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n{body}", body.len())
            .into()
    }
}
