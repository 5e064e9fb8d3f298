import contextlib
import ssl

import pytest
import trustme

from tests.http.peers import on_httpcore


@pytest.fixture(params=["direct", "httpcore"])
def either_transport(request):
    with on_httpcore() if request.param == "httpcore" else contextlib.nullcontext():
        yield


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    authority = trustme.CA()
    authority.path = str(tmp_path_factory.mktemp("authority") / "ca.pem")
    authority.cert_pem.write_to_path(authority.path)
    return authority


@pytest.fixture
def certify(authority, monkeypatch):
    """Makes a server's TLS context, by default from an authority that the client trusts."""
    monkeypatch.setenv("SSL_CERT_FILE", authority.path)

    def certify(name="127.0.0.1", *, issuer=authority, **options):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        issuer.issue_cert(name, **options).configure_cert(context)
        return context

    return certify


@pytest.fixture(params=["http", "https"])
def context(request, certify):
    return certify() if request.param == "https" else None
