package checks

import (
	"strconv"
	"strings"
)

// These accept just the URLs that the first release did, with Go 1.26's net/url in its default settings.

// hostBytes may stand unescaped in a host, as may all bytes outside ASCII.
const hostBytes = alphanumeric + `-_.~!$&'()*+,;=:[]<>"`

// isHTTPURL is for text without '?' and '#'. It wants a host, and no user.
func isHTTPURL(raw string) bool {
	scheme, rest, _ := strings.Cut(raw, "://")
	host, path, _ := strings.Cut(rest, "/")
	scheme = strings.Map(lowerASCII, scheme)
	_, pathIsEscaped := unescape(path, func(byte) bool { return true })
	return (scheme == "http" || scheme == "https") && isHost(host) && pathIsEscaped &&
		!strings.ContainsFunc(path, func(r rune) bool { return r < ' ' || r == 0x7f })
}

// isPeerURL wants only a scheme in lower case, a host without escapes, and a port.
func isPeerURL(raw string) bool {
	scheme, host, _ := strings.Cut(strings.TrimSuffix(raw, "/"), "://")
	colon := strings.LastIndexByte(host, ':')
	if (scheme != "http" && scheme != "https") || colon < 1 || strings.ContainsAny(host, ",%") || !isHost(host) {
		return false
	}
	port, err := strconv.ParseUint(host[colon+1:], 10, 16)
	return err == nil && port != 0
}

func lowerASCII(r rune) rune {
	if 'A' <= r && r <= 'Z' {
		return r + 'a' - 'A'
	}
	return r
}

// isHost is for a name or an address, with or without a port.
func isHost(host string) bool {
	if host == "" || strings.LastIndexByte(host, '[') > 0 || strings.ContainsFunc(host, func(r rune) bool {
		return r < 0x80 && !strings.ContainsRune(hostBytes+"%", r)
	}) {
		return false
	}
	if host[0] != '[' {
		name, port, _ := strings.Cut(host, ":")
		_, ok := unescape(name, func(b byte) bool { return b >= 0x80 || b == '%' })
		return ok && only(port, digits)
	}
	end := strings.LastIndexByte(host, ']')
	if end < 0 {
		return false
	}
	if port := host[end+1:]; port != "" && (port[0] != ':' || !only(port[1:], digits)) {
		return false
	}
	address, zone, hasZone := strings.Cut(host[1:end], "%25")
	zone, ok := unescape(zone, func(b byte) bool { return strings.IndexByte(hostBytes+"% ", b) >= 0 })
	return isIPv6(address) && ok && hasZone == (zone != "")
}

// unescape decodes each %XX, which must stand for an allowed byte.
func unescape(text string, allowed func(byte) bool) (string, bool) {
	var plain []byte
	for {
		before, after, found := strings.Cut(text, "%")
		if plain = append(plain, before...); !found {
			return string(plain), true
		}
		if len(after) < 2 {
			return "", false
		}
		b, err := strconv.ParseUint(after[:2], 16, 8)
		if err != nil || !allowed(byte(b)) {
			return "", false
		}
		plain, text = append(plain, byte(b)), after[2:]
	}
}

func isIPv6(address string) bool {
	// A dotted quad at the end stands for two groups.
	if last := strings.LastIndexByte(address, ':') + 1; last > 0 && isIPv4(address[last:]) {
		address = address[:last] + "0:0"
	}
	head, tail, shortened := strings.Cut(address, "::")
	groups := 0
	for _, part := range []string{head, tail} {
		if part == "" {
			continue
		}
		for group := range strings.SplitSeq(part, ":") {
			if groups++; group == "" || len(group) > 4 || !only(group, hexDigits) {
				return false
			}
		}
	}
	return (shortened && groups < 8) || (!shortened && groups == 8)
}

func isIPv4(address string) bool {
	fields := strings.Split(address, ".")
	for _, field := range fields {
		if _, err := strconv.ParseUint(field, 10, 8); err != nil || (len(field) > 1 && field[0] == '0') {
			return false
		}
	}
	return len(fields) == 4
}
