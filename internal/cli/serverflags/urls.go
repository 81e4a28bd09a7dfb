package serverflags

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/server"
	"github.com/muster/muster/server/member"
)

// URLList is a flag of comma-separated URLs, kept as host:port, with https:// before those that have TLS.
type URLList []string

func (l *URLList) Type() string   { return "urls" }
func (l *URLList) String() string { return strings.Join(member.URLs(*l), ",") }

func (l *URLList) Set(list string) error {
	*l = nil
	for _, raw := range SplitList(list) {
		address, err := addressOf(raw)
		if err != nil {
			return err
		}
		*l = append(*l, address)
	}
	if *l == nil {
		return errors.New("give at least one URL")
	}
	return nil
}

// optionalURLs is a URLList that may be empty.
type optionalURLs struct{ URLList }

func (l *optionalURLs) Set(list string) error {
	if l.URLList = nil; len(SplitList(list)) == 0 {
		return nil
	}
	return l.URLList.Set(list)
}

// named puts this machine's name in place of "every interface", which nobody can dial.
func (l *URLList) named() URLList {
	named := slices.Clone(*l)
	hostname, _ := os.Hostname()
	for i, address := range named {
		bare := strings.TrimPrefix(address, clientport.HTTPS)
		if host, port, _ := net.SplitHostPort(bare); host == "" || net.ParseIP(host).IsUnspecified() {
			named[i] = strings.TrimSuffix(address, bare) + net.JoinHostPort(cmp.Or(hostname, "localhost"), port)
		}
	}
	return named
}

func addressOf(raw string) (string, error) {
	parsed, err := url.Parse(raw)
	if err != nil || (parsed.Scheme != "http" && parsed.Scheme != "https") || parsed.User != nil ||
		strings.TrimSuffix(parsed.RequestURI(), "/") != "" {
		return "", fmt.Errorf("%q is not of the form http://HOST:PORT or https://HOST:PORT", raw)
	}
	if _, err := strconv.ParseUint(parsed.Port(), 10, 16); err != nil {
		return "", fmt.Errorf("%q needs a port from 0 to 65535", raw)
	}
	return strings.TrimPrefix(parsed.Scheme+"://"+parsed.Host, "http://"), nil
}

func hasFreePort(address string) bool { return strings.HasSuffix(address, ":0") }

func isRemote(address string) bool {
	host, _, _ := net.SplitHostPort(strings.TrimPrefix(address, clientport.HTTPS))
	return host != "localhost" && !net.ParseIP(host).IsLoopback()
}

// peerList is a flag of comma-separated NAME=URL. A name with several URLs is repeated.
type peerList []namedAddress

type namedAddress struct{ name, address string }

func (l *peerList) Type() string { return "members" }

func (l *peerList) String() string {
	entries := make([]string, len(*l))
	for i, entry := range *l {
		entries[i] = entry.name + "=" + member.URLs([]string{entry.address})[0]
	}
	return strings.Join(entries, ",")
}

func (l *peerList) Set(list string) error {
	*l = nil
	for _, entry := range SplitList(list) {
		name, raw, found := strings.Cut(entry, "=")
		if !found || name == "" {
			return fmt.Errorf("%q is not of the form NAME=http://HOST:PORT", entry)
		}
		address, err := addressOf(raw)
		if err != nil {
			return err
		}
		if i := slices.IndexFunc(*l, func(other namedAddress) bool { return other.address == address }); i >= 0 {
			return fmt.Errorf("%s is given to both %q and %q", raw, (*l)[i].name, name)
		}
		*l = append(*l, namedAddress{name, address})
	}
	if *l == nil {
		// Perhaps an unset variable: starting alone would make three clusters of one.
		return errors.New("give at least one member")
	}
	return nil
}

func (l *peerList) addressesOf(name string) (addresses URLList) {
	for _, entry := range *l {
		if entry.name == name {
			addresses = append(addresses, entry.address)
		}
	}
	return addresses
}

func (l *peerList) peers() (peers []server.Peer) {
	for _, entry := range *l {
		if !slices.ContainsFunc(peers, func(peer server.Peer) bool { return peer.Name == entry.name }) {
			peers = append(peers, server.Peer{Name: entry.name, URLs: member.URLs(l.addressesOf(entry.name))})
		}
	}
	return peers
}

func isHTTPS(address string) bool { return strings.HasPrefix(address, clientport.HTTPS) }
