package codepack

import (
	"crypto/sha256"
	"encoding/hex"
	"io"
	"regexp"

	pb "github.com/muster/muster/proto/muster/v1"
)

var sha256Pattern = regexp.MustCompile(`^[0-9a-f]{64}$`)

// Name reads an archive, and returns the hash and size by which a job refers to it.
func Name(archive io.Reader) (*pb.JobCode, error) {
	sum := sha256.New()
	size, err := io.Copy(sum, archive)
	if err != nil {
		return nil, err
	}
	code := &pb.JobCode{Sha256: hex.EncodeToString(sum.Sum(nil)), Bytes: size}
	return code, Validate(code)
}

// Validate refuses a name that no archive can have.
func Validate(code *pb.JobCode) error {
	switch {
	case !sha256Pattern.MatchString(code.GetSha256()):
		return invalid("%.80q is not a SHA-256 in lower-case hexadecimal", code.GetSha256())
	case code.GetBytes() <= 0:
		return invalid("the code's archive is empty")
	case code.GetBytes() > MaxArchiveBytes:
		return pb.Errorf(pb.Code_CODE_TOO_LARGE,
			"the code's archive has %d bytes, over the limit of %d", code.GetBytes(), MaxArchiveBytes)
	}
	return nil
}
