#include "connection.hpp"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <sstream>

#include "frames.hpp"

namespace fedpriv {
namespace {

constexpr int slice_ms = 50;

std::string reason() {
    const unsigned long error = ERR_peek_error();
    const char* text = ERR_SYSTEM_ERROR(error) ? std::strerror(ERR_GET_REASON(error)) : ERR_reason_error_string(error);
    return text ? text : "unknown cause";
}

void require(bool fine, const std::string& what) {
    if (!fine) throw Failure(what + " cannot be used (" + reason() + ")");
}

}  // namespace

void Deadline::restart() {
    started = Clock::now();
    allow_interrupt();
}

void Deadline::allow_interrupt() {
    if (Clock::now() - asked < std::chrono::milliseconds(slice_ms)) return;
    interrupt();
    asked = Clock::now();
}

void Deadline::wait(int socket, short events, const std::string& who) {
    pollfd watched{socket, events, 0};
    do {
        allow_interrupt();
        if (std::chrono::duration<double>(Clock::now() - started).count() > seconds) {
            std::ostringstream text;
            text << who << " did not answer within " << seconds << " s";
            throw Failure(text.str());
        }
    } while (poll(&watched, 1, slice_ms) <= 0);
}

Connection::Connection(int socket, std::string name, const Identity& own, const std::string& trusted, Deadline& deadline)
    : socket(socket), label(std::move(name)), deadline(deadline) {
    ERR_clear_error();
    const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> owner(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
    SSL_CTX* context = owner.get();
    require(context && SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION), "TLS");
    // MP-SPDZ speaks TLS 1.2 and takes the first cipher that it is offered. AES-128 is the quickest.
    require(SSL_CTX_set_cipher_list(context, "ECDHE+AES128+AESGCM:ECDHE+AESGCM"), "AES-GCM");
    require(SSL_CTX_use_certificate_file(context, own.certificate.c_str(), SSL_FILETYPE_PEM) == 1, own.certificate);
    require(SSL_CTX_use_PrivateKey_file(context, own.key.c_str(), SSL_FILETYPE_PEM) == 1, own.key);
    require(SSL_CTX_load_verify_file(context, trusted.c_str()), trusted);
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
    SSL_CTX_set_options(context, SSL_OP_IGNORE_UNEXPECTED_EOF);  // Safe: a frame that is cut short is an error.
    tls.reset(SSL_new(context));
    require(tls && SSL_set_fd(tls.get(), socket), "TLS");

    const int on = 1;
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    fcntl(socket, F_SETFL, fcntl(socket, F_GETFL) | O_NONBLOCK);
    introduce(own.client);
    complete([&] { return SSL_connect(tls.get()); });
}

// The client's number goes first, in the clear.
void Connection::introduce(int client) {
    const std::string digits = std::to_string(client);
    const std::string frame = std::string{char(digits.size()), 0, 0, 0} + digits;
    deadline.wait(socket, POLLOUT, label);
    if (send(socket, frame.data(), frame.size(), 0) != ssize_t(frame.size()))
        throw Failure(label + " closed the connection");
}

template <class Call>
void Connection::complete(Call call) {
    for (;;) {
        ERR_clear_error();
        const int result = call();
        if (result > 0) return;
        const int error = SSL_get_error(tls.get(), result);
        if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE) {
            deadline.wait(socket, error == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT, label);
            continue;
        }
        if (const long verdict = SSL_get_verify_result(tls.get()); verdict != X509_V_OK)
            throw Failure(label + " did not present the certificate that is on file for it (" +
                          X509_verify_cert_error_string(verdict) + ")");
        if (error == SSL_ERROR_SSL) throw Failure("TLS with " + label + " failed (" + reason() + ")");
        throw Failure(label + " closed the connection");
    }
}

void Connection::read(void* data, size_t size) {
    for (size_t done = 0, got = 0; done < size; done += got)
        complete([&] { return SSL_read_ex(tls.get(), static_cast<char*>(data) + done, size - done, &got); });
    received += size;
}

void Connection::write(const void* data, size_t size) {
    size_t written;
    complete([&] { return SSL_write_ex(tls.get(), data, size, &written); });
    sent += size;
}

unsigned long subject_hash(const std::string& certificate) {
    ERR_clear_error();
    const std::unique_ptr<BIO, decltype(&BIO_free)> file(BIO_new_file(certificate.c_str(), "r"), BIO_free);
    require(bool(file), certificate);
    const std::unique_ptr<X509, decltype(&X509_free)> parsed(PEM_read_bio_X509(file.get(), nullptr, nullptr, nullptr),
                                                             X509_free);
    require(bool(parsed), certificate);
    return X509_subject_name_hash(parsed.get());
}

}  // namespace fedpriv
