// Package workspace manages a job's folder on one node: its layout, fetching the job's code, and serving its files.
//
//	jobs/ID.SERIAL/
//	  code/                the job's code, and its working directory
//	  code/outputs/NAME/   ${{outputs.NAME}}; Azure ML's scripts write to ./outputs
//	  code/logs/           Azure ML's scripts write to ./logs too
//	  user_logs/           what the ranks, their launcher and the services print
//	  ranks/RANK/          models/, logs/ and result/
//	  tensorboard/
//
// A workspace is kept between attempts, so a job that restarts on the same node finds its checkpoints.
package workspace

import (
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// The folders that each rank has.
const (
	Models = "models"
	Logs   = "logs"
	Result = "result"
)

// The folders of a workspace, as a pb.FileQuery names them.
const (
	CodeDir        = "code"
	OutputsDir     = "code/outputs"
	CodeLogsDir    = "code/logs"
	UserLogsDir    = "user_logs"
	RanksDir       = "ranks"
	TensorBoardDir = "tensorboard"
)

const (
	jobsDir       = "jobs"
	nodeLogName   = "std_log.txt"
	rankLogFormat = "std_log_process_%d.txt"
)

// NoRank is the rank of files that belong to a whole node.
const NoRank = -1

// RankOfLog reports whether a path in a workspace is the log of a rank, or of NoRank.
func RankOfLog(path string) (rank int, ok bool) {
	_, err := fmt.Sscanf(path, UserLogsDir+"/"+rankLogFormat, &rank)
	if err == nil && rank >= 0 && path == Dir("").Log(rank) {
		return rank, true
	}
	return NoRank, path == Dir("").NodeLog()
}

// RankOfFile splits a path in a rank's folder into the rank and the path below that folder.
func RankOfFile(path string) (rank int, below string, ok bool) {
	rest, inRanks := strings.CutPrefix(path, RanksDir+"/")
	number, below, inFolder := strings.Cut(rest, "/")
	rank, err := strconv.Atoi(number)
	return rank, below, inRanks && inFolder && err == nil && rank >= 0 && strconv.Itoa(rank) == number
}

// Dir is the path of a workspace. The empty Dir gives paths as a pb.FileQuery names them.
type Dir string

// Folder returns the folder of a work directory that holds its workspaces.
func Folder(workDir string) string { return filepath.Join(workDir, jobsDir) }

// Of returns a job's workspace. The serial distinguishes jobs that had the same id.
func Of(workDir, job string, serial uint64) Dir {
	return Dir(filepath.Join(workDir, jobsDir, fmt.Sprintf("%s.%d", url.PathEscape(job), serial)))
}

func (d Dir) join(elem ...string) string { return filepath.Join(string(d), filepath.Join(elem...)) }

// Code is the job's working directory.
func (d Dir) Code() string { return d.join(CodeDir) }

// Log is the file for a rank's stdout and stderr. It is append-only.
func (d Dir) Log(rank int) string { return d.join(UserLogsDir, fmt.Sprintf(rankLogFormat, rank)) }

// NodeLog is the file for output that belongs to no single rank.
func (d Dir) NodeLog() string { return d.join(UserLogsDir, nodeLogName) }

// ServiceLog is the file for a service's output.
func (d Dir) ServiceLog(name string) string {
	return d.join(UserLogsDir, "service_"+url.PathEscape(name)+".txt")
}

// Folder is a rank's Models, Logs or Result.
func (d Dir) Folder(rank int, name string) string { return d.join(RanksDir, strconv.Itoa(rank), name) }

// TensorBoard is the folder for event files.
func (d Dir) TensorBoard() string { return d.join(TensorBoardDir) }

// Output is the folder of an output that names no path of its own.
func (d Dir) Output(name string) string { return d.join(OutputsDir, url.PathEscape(name)) }

// Prepare makes the folders that the given ranks write to.
func (d Dir) Prepare(ranks ...int) error {
	folders := []string{d.join(UserLogsDir), d.TensorBoard()}
	for _, rank := range ranks {
		folders = append(folders, d.Folder(rank, Models), d.Folder(rank, Logs), d.Folder(rank, Result))
	}
	for _, folder := range folders {
		if err := os.MkdirAll(folder, 0o755); err != nil {
			return err
		}
	}
	return nil
}

type Entry struct {
	Job    string
	Serial uint64
	Dir    Dir
}

func List(workDir string) ([]Entry, error) {
	found, err := os.ReadDir(filepath.Join(workDir, jobsDir))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var entries []Entry
	for _, entry := range found {
		suffix := filepath.Ext(entry.Name())
		job, badJob := url.PathUnescape(strings.TrimSuffix(entry.Name(), suffix))
		serial, badSerial := strconv.ParseUint(strings.TrimPrefix(suffix, "."), 10, 64)
		if badJob == nil && badSerial == nil {
			entries = append(entries, Entry{job, serial, Of(workDir, job, serial)})
		}
	}
	return entries, nil
}
