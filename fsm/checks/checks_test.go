package checks

import (
	"net/url"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

func jobAt(endpoint, name string) *pb.Request {
	return ops.SubmitJob(&pb.JobSpec{
		Id: name, Command: "true", Resources: &pb.JobResources{InstanceCount: 1},
		CheckpointStorage: &pb.CheckpointStorage{Type: "s3", Bucket: name, EndpointUrl: endpoint},
	})
}

func memberAt(peerURL string) *pb.Request {
	change := &pb.MemberChange{Kind: pb.MemberChange_KIND_UPDATE, PeerUrls: []string{peerURL}}
	return &pb.Request{Body: &pb.Request_ChangeMembers{ChangeMembers: change}}
}

func TestURLsAreJudgedAlikeUnderEveryGODEBUG(t *testing.T) {
	for _, setting := range []string{"", "urlstrictcolons=0"} {
		t.Setenv("GODEBUG", setting)
		for endpoint, valid := range map[string]bool{
			"http://minio:9000": true, "HTTPS://minio/a%20b": true, "http://[fe80::1%25eth0]:1": true, "http://:": true,
			"http://minio:9000:9000": false, "http://[1.2.3.4]": false, "http://me@minio": false,
			"http://minio/%zz": false,
			"http://minio?":    false, "minio:9000": false, "http://": false,
		} {
			assert.Equal(t, valid, Validate(jobAt(endpoint, "a")) == nil, "%s under %q", endpoint, setting)
		}
	}
}

// joined draws texts that come close to the grammar of which the pieces are parts.
func joined(most int, pieces ...string) *rapid.Generator[string] {
	return rapid.Map(rapid.SliceOfN(rapid.SampledFrom(pieces), 0, most),
		func(s []string) string { return strings.Join(s, "") })
}

var nearURLs = rapid.Custom(func(t *rapid.T) string {
	odd := joined(3, "a", "1", ":", "/", "%", "%25", "%41", "%c3", "%20", "%2f", "é", "\xff", " ", "\x7f", "[", "]",
		"@", "?", "#", ",", "<", "^", "+")
	groups := joined(9, "1:", "1:", "1:", "ab:", "0000:", "00000:", ":", "::", "g:").Draw(t, "groups")
	last := rapid.SampledFrom([]string{"", "1", "1", "1.2.3.4", "1.2.3", "01.2.3.4", "1.2.3.256"}).Draw(t, "last")
	host := rapid.SampledFrom([]string{"host", "host", "", "[" + groups + last + "]",
		"[::1%25" + odd.Draw(t, "zone") + "]"}).Draw(t, "host")
	scheme := rapid.SampledFrom([]string{"http://", "http://", "http://", "https://", "HTTP://", "http:/", "ftp://",
		""}).Draw(t, "scheme")
	maybe := rapid.OneOf(rapid.Just(""), rapid.Just(""), odd)
	port := rapid.SampledFrom([]string{"", ":", ":80", ":80", ":80/", ":0", ":65536", ":1:2"}).Draw(t, "port")
	return scheme + host + maybe.Draw(t, "before the port") + port + maybe.Draw(t, "after the port")
})

// The first release's rules, which relied on the standard library.
var (
	releaseName   = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9._-]*$`)
	releaseBucket = regexp.MustCompile(`^[A-Za-z0-9$][A-Za-z0-9._-]{0,254}$`)
)

func releaseAcceptsEndpoint(raw string) bool {
	u, err := url.Parse(raw)
	return raw == "" || err == nil && u.Host != "" && (u.Scheme == "http" || u.Scheme == "https") &&
		u.User == nil && utf8.ValidString(raw) && !strings.ContainsAny(raw, "?#")
}

func releaseAcceptsPeerURL(raw string) bool {
	u, err := url.Parse(raw)
	if err != nil || u.Hostname() == "" || strings.Contains(raw, ",") {
		return false
	}
	port, err := strconv.ParseUint(u.Port(), 10, 16)
	bare := strings.TrimSuffix(raw, "/")
	return err == nil && port != 0 && (bare == "http://"+u.Host || bare == "https://"+u.Host)
}

func TestTheFrozenChecksGiveWhatTheFirstReleasesDid(t *testing.T) {
	if !strings.HasPrefix(runtime.Version(), "go1.26") {
		t.Skip("the first release was built with Go 1.26, and another's library may judge differently")
	}
	t.Setenv("GODEBUG", "")
	rapid.Check(t, func(t *rapid.T) {
		for range 100 {
			raw, name := nearURLs.Draw(t, "URL"),
				joined(3, "a", "Z", "0", "_", "$", ".", "-", "\n", "é").Draw(t, "name")
			for req, accepted := range map[*pb.Request]bool{
				jobAt(raw, "a"): releaseAcceptsEndpoint(raw),
				memberAt(raw):   releaseAcceptsPeerURL(raw),
				jobAt("", name): releaseName.MatchString(name) && releaseBucket.MatchString(name),
			} {
				err := Validate(req)
				require.Equal(t, accepted, err == nil, "%q, %q", raw, name)
				require.True(t, accepted || err.GetCode() == pb.Code_CODE_INVALID, "%q, %q", raw, name)
			}
			require.Equal(t, url.PathEscape("a"+raw), keyrange.Segment("a"+raw))
		}
	})
	for r := range rune(unicode.MaxRune + 1) {
		if isPrint(r) != unicode.IsPrint(r) || IsControl(r) != unicode.IsControl(r) {
			t.Fatalf("%U is judged differently", r)
		}
	}
	for b := range 256 {
		name := string([]byte{byte(b)})
		require.Equal(t, url.PathEscape(name), keyrange.Segment(name))
	}
}

func TestBcryptHashes(t *testing.T) {
	pattern := regexp.MustCompile(`^\$2[abxy]?\$(0[4-9]|1[0-4])\$[./A-Za-z0-9]{53}$`)
	for _, variant := range []string{"$2", "$2a", "$2y", "$2c", "$2ab", "$3", "2a", "$"} {
		for _, cost := range []string{"03", "04", "09", "0:", "10", "14", "15", "4", "010"} {
			for _, last := range []string{"", "/", "$", "\n", "aa"} {
				hash := variant + "$" + cost + "$" + strings.Repeat("a", 52) + last
				assert.Equal(t, pattern.MatchString(hash), IsBcryptHash(hash), hash)
			}
		}
	}
}
