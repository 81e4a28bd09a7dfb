package certs

import (
	"errors"
	"fmt"
	"net"
	"net/url"
	"strconv"
	"strings"
)

// ParseEndpoint returns an endpoint's host:port, and whether to call it with
// TLS. A URL's scheme decides. Without one, it is TLS if there are options for it.
func ParseEndpoint(endpoint string, options ClientOptions) (address string, secure bool, err error) {
	if strings.Contains(endpoint, "@") {
		return "", false, errors.New("an endpoint cannot carry a user or a password")
	}
	address, secure = strings.TrimSpace(endpoint), options != ClientOptions{}
	if parsed, err := url.Parse(address); err == nil && strings.Contains(address, "://") {
		if parsed.Scheme != "http" && parsed.Scheme != "https" {
			return "", false, fmt.Errorf("the endpoint %q has the scheme %s; only http and https are supported", endpoint, parsed.Scheme)
		}
		address, secure = parsed.Host, parsed.Scheme == "https"
	}
	host, port, err := net.SplitHostPort(address)
	if number, _ := strconv.ParseUint(port, 10, 32); err != nil || host == "" || number == 0 || number > 65535 {
		return "", false, fmt.Errorf("the endpoint %q is neither host:port nor http[s]://host:port", endpoint)
	}
	return address, secure, nil
}
